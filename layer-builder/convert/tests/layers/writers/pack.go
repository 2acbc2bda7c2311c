// Writes the current folder to stdout with Go's archive/tar, in the format named.
package main

import (
	"archive/tar"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	format := map[string]tar.Format{"GNU": tar.FormatGNU, "PAX": tar.FormatPAX}[os.Args[1]]
	out := tar.NewWriter(os.Stdout)
	firstNames := map[uint64]string{}
	must(0, filepath.Walk(".", func(path string, info fs.FileInfo, err error) error {
		header := must(tar.FileInfoHeader(must(info, err), ""))
		header.Name, header.Format = path, format
		header.ModTime = header.ModTime.Truncate(time.Second)
		inode := info.Sys().(*syscall.Stat_t).Ino
		if first, seen := firstNames[inode]; seen {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, first, 0
		} else if header.Typeflag == tar.TypeSymlink {
			header.Linkname = must(os.Readlink(path))
		}
		firstNames[inode] = path
		must(0, out.WriteHeader(header))
		if header.Typeflag == tar.TypeReg {
			must(out.Write(must(os.ReadFile(path))))
		}
		return nil
	}))
	must(0, out.Close())
}
