// Command growing makes one slow call, during which its goroutine's stack is moved.
package main

import (
	"runtime"
	"time"
)

//go:noinline
func descend(depth int) int {
	var room [100]int
	if depth > 0 {
		room[depth%100] = descend(depth - 1)
	}
	return room[depth/100]
}

//go:noinline
func handle() {
	descend(500)
	time.Sleep(50 * time.Millisecond)
}

func main() {
	runtime.LockOSThread()
	handle()
}
