// Spends so many million calls in one method of an interface, which a profile lets the compiler call directly.
package main

import (
	"os"
	"strconv"
)

type shaped interface{ area(scale int) int }

type square struct{ side int }

type line struct{}

func (own square) area(scale int) int { return own.side * own.side % (scale | 1) }

func (line) area(int) int { return 0 }

//go:noinline
func total(shape shaped, turns int) (sum int) {
	for turn := 0; turn < turns; turn++ {
		sum += shape.area(turn)
	}
	return sum
}

func main() {
	millions, _ := strconv.Atoi(os.Args[1])
	if total(square{7}, millions*1_000_000)+total(line{}, 10) < 0 {
		os.Exit(1)
	}
}
