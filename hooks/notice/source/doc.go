// Package source watches for signs that the node is going away, and keeps the
// notice store up to date with them. The sources are the metadata services of
// AWS, Azure and Google Cloud, systemd-logind, and the node's free disk space
// and memory. Each source has its own file.
package source
