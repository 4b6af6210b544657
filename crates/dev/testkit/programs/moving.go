// One call in ten blocks for at least 80 ms, and comes back on another thread.
package main

import (
	"runtime"
	"syscall"
	"time"
)

//go:noinline
func handle(isSlow bool) {
	before := syscall.Gettid()
	if isSlow {
		// With one processor, this takes the thread that the sleeper leaves, for good.
		for syscall.Gettid() == before {
			go func() {
				runtime.LockOSThread()
				time.Sleep(time.Hour)
			}()
			time.Sleep(80 * time.Millisecond)
		}
	}
}

func main() {
	runtime.GOMAXPROCS(1)
	for request := 0; request < 10; request++ {
		handle(request == 7)
	}
}
