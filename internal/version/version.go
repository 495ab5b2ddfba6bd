// Package version holds the release that the linker stamps into each binary.
package version

// Version is set by the Makefile.
var Version = "devel"
