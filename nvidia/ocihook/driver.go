package ocihook

import (
	"flag"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/nvidia/ocihook/ldcache"
	"github.com/gpuguard/gpuguard/nvidia/rootfs"
)

const (
	loaderCachePath = "/etc/ld.so.cache"
	// loaderConfigPath lists the driver's directories, so that its libraries stay in the cache
	// if the container runs ldconfig. The name sorts last because those directories may also
	// hold other libraries, and the directories that the image configures must take precedence.
	loaderConfigPath = "/etc/ld.so.conf.d/zz-gpuguard.conf"
	// maxCacheSize limits the size of the image's ld.so.cache. It is enough for about 200,000 libraries.
	maxCacheSize = 16 << 20
)

type symlink struct {
	// target is the content of the symlink.
	target string
	// name is the path of the symlink in the container.
	name string
}

// linkDriver lets the dynamic loader find the driver's mounted libraries. It creates their
// symlinks and adds them to ld.so.cache. The arguments are --library=PATH for each library,
// and --link=TARGET::NAME for each additional symlink.
func linkDriver(root rootfs.Root, args []string) error {
	libraries, links, err := parseLinkDriverArgs(args)
	if err != nil {
		return err
	}

	var entries []ldcache.Entry
	for _, library := range libraries {
		entry, hasSoname, err := readLibrary(root, library)
		if err != nil {
			return err
		}
		if !hasSoname {
			continue
		}
		entries = append(entries, entry)
		// The cache entry refers to the soname, which needs a symlink if the file has another name.
		if entry.Path != library {
			links = append(links, symlink{target: path.Base(library), name: entry.Path})
		}
	}

	for _, link := range links {
		if err := rootfs.IgnoreErrVolume(root.Symlink(link.target, link.name)); err != nil {
			return err
		}
	}
	if len(entries) == 0 {
		return nil
	}
	entries = append(entries, aliasEntries(entries, links)...)
	return updateLoader(root, entries)
}

func parseLinkDriverArgs(args []string) (libraries []string, links []symlink, err error) {
	flags := flag.NewFlagSet("link-driver", flag.ContinueOnError)
	flags.Func("library", "", func(value string) error {
		libraries = append(libraries, value)
		return nil
	})
	flags.Func("link", "", func(value string) error {
		target, name, _ := strings.Cut(value, "::")
		if target == "" || !path.IsAbs(name) {
			return fmt.Errorf("%q is not TARGET::/NAME", value)
		}
		links = append(links, symlink{target: target, name: name})
		return nil
	})
	if err := flags.Parse(args); err != nil {
		return nil, nil, err
	}
	return libraries, links, nil
}

// readLibrary returns the cache entry for a library in the container.
func readLibrary(root rootfs.Root, name string) (entry ldcache.Entry, hasSoname bool, err error) {
	err = root.Read(name, func(file *io.SectionReader) error {
		entry, hasSoname = ldcache.Describe(file, path.Dir(name))
		return nil
	})
	return entry, hasSoname, err
}

// aliasEntries returns cache entries for the symlinks that point to a soname in the same directory,
// such as libcuda.so -> libcuda.so.1. Programs also load the driver by these names.
func aliasEntries(entries []ldcache.Entry, links []symlink) []ldcache.Entry {
	var aliases []ldcache.Entry
	for _, entry := range entries {
		for _, link := range links {
			linkDir := path.Dir(link.name)
			pointsToEntry := path.Join(linkDir, link.target) == entry.Path
			if pointsToEntry && linkDir == path.Dir(entry.Path) {
				aliases = append(aliases, ldcache.Entry{Name: path.Base(link.name), Path: link.name, Flags: entry.Flags})
			}
		}
	}
	return aliases
}

// updateLoader adds the entries to the container's ld.so.cache, and their directories to ld.so.conf.d.
func updateLoader(root rootfs.Root, entries []ldcache.Entry) error {
	cache, err := readCache(root)
	if err != nil {
		return err
	}
	cache.Prefer(entries...)

	var configLines []string
	for _, entry := range entries {
		line := path.Dir(entry.Path) + "\n"
		if !slices.Contains(configLines, line) {
			configLines = append(configLines, line)
		}
	}
	config := []byte(strings.Join(configLines, ""))
	if err := rootfs.IgnoreErrVolume(root.WriteFile(loaderConfigPath, config)); err != nil {
		return err
	}
	return rootfs.IgnoreErrVolume(root.WriteFile(loaderCachePath, cache.Bytes()))
}

// readCache reads the container's ld.so.cache. It returns an empty cache if the file cannot
// be opened or is malformed, because the dynamic loader ignores such a file too. It returns
// an error only if the file is too large, or if reading the opened file fails.
func readCache(root rootfs.Root) (ldcache.Cache, error) {
	var (
		cache   ldcache.Cache
		readErr error
	)
	_ = root.Read(loaderCachePath, func(file *io.SectionReader) error {
		cache, readErr = parseCacheFile(file)
		return nil
	})
	return cache, readErr
}

func parseCacheFile(file *io.SectionReader) (ldcache.Cache, error) {
	if file.Size() > maxCacheSize {
		err := fmt.Errorf("the image's %s is larger than the limit of %d MiB", loaderCachePath, maxCacheSize>>20)
		return ldcache.Cache{}, err
	}
	data, err := io.ReadAll(file)
	if err != nil {
		return ldcache.Cache{}, err
	}
	// Parse returns an empty cache for a malformed file.
	cache, _ := ldcache.Parse(data)
	return cache, nil
}
