// Functions of a few instructions each, so that any skid crosses calls and returns.
//
// None checks its stack, as that is where the scheduler would preempt a goroutine so slow.
package main

import "runtime"

var sink int

type shape interface{ area() int }

type square struct{ side int }

//go:noinline
//go:nosplit
func (s *square) area() int { return product(s.side, s.side) + 1 }

//go:noinline
//go:nosplit
func product(a, b int) int { return a * b }

//go:noinline
//go:nosplit
func cube(n int) int { return product(n, product(n, n)) }

var some shape = &square{3}

//go:noinline
//go:nosplit
func work(rounds int) {
	for round := 0; round < rounds; round++ {
		sink += some.area()
		sink += cube(round)
		sink += product(round, 2)
	}
}

// Only the first thread is stepped.
func init() { runtime.LockOSThread() }

func main() { work(4) }
