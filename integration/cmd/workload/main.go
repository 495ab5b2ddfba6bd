// Command workload is the program inside the test node's images.
package main

import (
	"log"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	commands := map[string]func([]string) error{"pause": pause, "probe": probe, "train": train, "hog": hog}
	if len(os.Args) < 2 || commands[os.Args[1]] == nil {
		log.Fatal("usage: workload pause|probe|train|hog")
	}
	if err := commands[os.Args[1]](os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

// pause waits to be stopped. Its arguments only mark it in a list of processes.
func pause([]string) error {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT)
	<-stop
	return nil
}

// hog takes a gibibyte of memory.
func hog([]string) error {
	memory := make([]byte, 1<<30)
	for i := range memory {
		memory[i] = 1
	}
	return nil
}
