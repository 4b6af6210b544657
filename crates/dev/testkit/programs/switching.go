// Spends about half a second in one of the ways in which Go's runtime changes stacks, or in none.
package main

import (
	"os"
	"runtime"
	"time"
)

var sink uint64

func stir(value uint64) uint64 { return value*6364136223846793005 + value>>7 }

func stirTwice(value uint64) uint64 { return stir(stir(value)) }

//go:noinline
func plain() {
	value := sink + 1
	for step := 0; step < 100000; step++ {
		value = stirTwice(value)
	}
	sink = value
}

// The stack is read on the thread's own.
//
//go:noinline
func system() {
	var addresses [16]uintptr
	for step := 0; step < 500; step++ {
		runtime.Callers(0, addresses[:])
	}
}

// So is the clock, in the vDSO.
//
//go:noinline
func clock() {
	for step := 0; step < 5000; step++ {
		sink += uint64(time.Now().Nanosecond())
	}
}

// The scheduler runs there too, and for no goroutine.
//
//go:noinline
func yield() {
	for step := 0; step < 1000; step++ {
		runtime.Gosched()
	}
}

//go:noinline
func repeat(work func()) {
	for start := time.Now(); time.Since(start) < 500*time.Millisecond; {
		work()
	}
}

func main() {
	repeat(map[string]func(){"plain": plain, "system": system, "clock": clock, "yield": yield}[os.Args[1]])
}
