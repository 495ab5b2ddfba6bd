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
	loaderCache = "/etc/ld.so.cache"
	// loaderConfig keeps the driver in the cache when the container runs ldconfig.
	// It comes last: its directory may have other libraries, which the image overrides.
	loaderConfig = "/etc/ld.so.conf.d/zz-gpuguard.conf"
	// maxCacheSize is some 200,000 libraries.
	maxCacheSize = 16 << 20
)

type symlink struct{ target, name string }

// linkDriver makes the driver's mounted libraries loadable. Its arguments are
// --library=PATH for each, and --link=TARGET::NAME for further links.
func linkDriver(root rootfs.Root, args []string) error {
	var libraries []string
	var links []symlink
	flags := flag.NewFlagSet("link-driver", flag.ContinueOnError)
	flags.Func("library", "", func(name string) error { libraries = append(libraries, name); return nil })
	flags.Func("link", "", func(link string) error {
		target, name, _ := strings.Cut(link, "::")
		if target == "" || !path.IsAbs(name) {
			return fmt.Errorf("%q is not TARGET::/NAME", link)
		}
		links = append(links, symlink{target, name})
		return nil
	})
	if err := flags.Parse(args); err != nil {
		return err
	}

	var entries []ldcache.Entry
	for _, name := range libraries {
		err := root.Read(name, func(file *io.SectionReader) error {
			if entry, hasSoname := ldcache.Describe(file, path.Dir(name)); hasSoname {
				entries = append(entries, entry)
				if entry.Path != name {
					links = append(links, symlink{path.Base(name), entry.Path})
				}
			}
			return nil
		})
		if err != nil {
			return err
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
	return updateLoader(root, append(entries, aliases(entries, links)...))
}

// aliases returns entries for links such as libcuda.so, by which programs also load the driver.
func aliases(entries []ldcache.Entry, links []symlink) (found []ldcache.Entry) {
	for _, entry := range entries {
		for _, link := range links {
			if path.Join(path.Dir(link.name), link.target) == entry.Path && path.Dir(link.name) == path.Dir(entry.Path) {
				found = append(found, ldcache.Entry{Name: path.Base(link.name), Path: link.name, Flags: entry.Flags})
			}
		}
	}
	return found
}

func updateLoader(root rootfs.Root, entries []ldcache.Entry) error {
	cache, err := readCache(root)
	if err != nil {
		return err
	}
	cache.Prefer(entries...)
	var dirs []string
	for _, entry := range entries {
		if line := path.Dir(entry.Path) + "\n"; !slices.Contains(dirs, line) {
			dirs = append(dirs, line)
		}
	}
	if err := rootfs.IgnoreErrVolume(root.WriteFile(loaderConfig, []byte(strings.Join(dirs, "")))); err != nil {
		return err
	}
	return rootfs.IgnoreErrVolume(root.WriteFile(loaderCache, cache.Bytes()))
}

// readCache takes a file that the loader would pass over for an empty one.
func readCache(root rootfs.Root) (cache ldcache.Cache, err error) {
	_ = root.Read(loaderCache, func(file *io.SectionReader) error {
		var data []byte
		if file.Size() > maxCacheSize {
			err = fmt.Errorf("the image's %s is larger than the limit of %d MiB", loaderCache, maxCacheSize>>20)
		} else if data, err = io.ReadAll(file); err == nil {
			cache, _ = ldcache.Parse(data)
		}
		return nil
	})
	return cache, err
}
