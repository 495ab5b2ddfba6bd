// Package kubelet reads the settings of the kubelet that runs on this node.
package kubelet

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/node"
)

// ErrNotRunning means that no kubelet process was found.
var ErrNotRunning = errors.New("no kubelet process is running")

// Kubelet is how kubelet is set up.
type Kubelet struct {
	// Facts has the default ImageRoot, which is containerd's to say.
	Facts      node.Facts
	Kubeconfig string
	NodeName   string
}

// Discover reads kubelet's command line and files, and lays the operator's
// settings over them. With an error it returns upstream's defaults for what it
// could not learn.
func Discover(overrides config.Kubelet) (Kubelet, error) {
	k := Kubelet{Facts: node.Defaults()}
	args, cwd, err := findProcess()
	if err == nil {
		k, err = fromArgs(args, cwd)
	}
	hostname, _ := os.Hostname()
	k.Facts.KubeletRoot = cmp.Or(overrides.RootDir, k.Facts.KubeletRoot)
	k.Kubeconfig = cmp.Or(overrides.Kubeconfig, k.Kubeconfig)
	k.NodeName = cmp.Or(overrides.NodeName, strings.ToLower(cmp.Or(k.NodeName, hostname)))
	return k, err
}

func findProcess() (args []string, cwd string, err error) {
	names, err := filepath.Glob("/proc/[0-9]*/comm")
	if err != nil {
		return nil, "", err
	}
	for _, name := range names {
		dir := filepath.Dir(name)
		if comm, _ := os.ReadFile(name); string(comm) != "kubelet\n" || !isHostProcess(dir) {
			continue
		}
		cmdline, err := os.ReadFile(filepath.Join(dir, "cmdline"))
		if err != nil {
			return nil, "", err
		}
		cwd, err := os.Readlink(filepath.Join(dir, "cwd"))
		return strings.Split(strings.TrimSuffix(string(cmdline), "\x00"), "\x00")[1:], cwd, err
	}
	return nil, "", ErrNotRunning
}

// isHostProcess passes over the kubelets that CI jobs run in their pods, and
// whatever else calls itself one.
func isHostProcess(procDir string) bool {
	process, processErr := os.Stat(procDir)
	root, rootErr := os.Stat(filepath.Join(procDir, "root"))
	ownRoot, ownErr := os.Stat("/")
	if errors.Join(processErr, rootErr, ownErr) != nil {
		return false
	}
	owner, ok := process.Sys().(*syscall.Stat_t)
	return ok && owner.Uid == 0 && os.SameFile(root, ownRoot)
}

func fromArgs(args []string, cwd string) (Kubelet, error) {
	k := Kubelet{Facts: node.Defaults()}
	flags := pflag.NewFlagSet("kubelet", pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.SetOutput(io.Discard)
	var (
		file    = flags.String("config", "", "")
		dropIns = flags.String("config-dir", "", "")
		hard    = flags.StringSlice("eviction-hard", nil, "")
		soft    = flags.StringSlice("eviction-soft", nil, "")
		timeout = flags.Duration("runtime-request-timeout", 0, "")
	)
	flags.StringVar(&k.Facts.KubeletRoot, "root-dir", k.Facts.KubeletRoot, "")
	flags.StringVar(&k.Kubeconfig, "kubeconfig", "", "")
	flags.StringVar(&k.NodeName, "hostname-override", "", "")
	if err := flags.Parse(args); err != nil {
		return k, fmt.Errorf("kubelet's command line: %w", err)
	}
	for _, path := range []*string{file, dropIns, &k.Facts.KubeletRoot, &k.Kubeconfig} {
		if *path != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(cwd, *path)
		}
	}

	settings, err := readSettings(*file, *dropIns)
	if err != nil {
		return k, err
	}
	// A flag replaces its whole map.
	if flags.Changed("eviction-hard") {
		settings.EvictionHard = splitThresholds(*hard)
	}
	if flags.Changed("eviction-soft") {
		settings.EvictionSoft = splitThresholds(*soft)
	}
	k.Facts.RequestTimeout.Duration = cmp.Or(*timeout, settings.RuntimeRequestTimeout.Duration, k.Facts.RequestTimeout.Duration)
	thresholds, err := settings.thresholds()
	if err == nil {
		k.Facts.Thresholds = thresholds
	}
	return k, err
}

func splitThresholds(statements []string) map[string]string {
	thresholds := map[string]string{}
	for _, statement := range statements {
		if signal, level, found := strings.Cut(statement, "<"); found {
			thresholds[strings.TrimSpace(signal)] = strings.TrimSpace(level)
		}
	}
	return thresholds
}
