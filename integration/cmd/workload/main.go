// Command workload is the program inside the test node's images.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	var subcommand string
	if len(os.Args) > 1 {
		subcommand = os.Args[1]
	}

	var err error
	switch subcommand {
	case "pause":
		pause()
	case "hog":
		hog()
	case "euid":
		fmt.Println("Effective uid:", os.Geteuid())
	case "sentry":
		err = sentry(os.Args[2])
	case "probe":
		err = probe(os.Args[2:])
	case "open":
		err = openDevices(os.Args[2:])
	case "launch":
		err = launch(os.Args[2:])
	case "train":
		err = train(os.Args[2:])
	default:
		err = errors.New("usage: workload pause|probe|open|train|launch|hog|sentry|euid")
	}
	if err != nil {
		log.Fatal(err)
	}
}

// pause waits for SIGTERM or SIGINT. It ignores its arguments, which tests use to find it in a list of processes.
func pause() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT)
	<-stop
}

// hog allocates 1 GiB of memory and writes to all of it.
func hog() {
	memory := make([]byte, 1<<30)
	for i := range memory {
		memory[i] = 1
	}
}
