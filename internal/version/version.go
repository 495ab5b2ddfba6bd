// Package version holds gpuguard's release version.
package version

// Version is the release version. The Makefile sets it at link time.
var Version = "devel"
