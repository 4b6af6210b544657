// Goroutines that are preempted by signals, grow their stacks, make garbage and recover from a fault.
package main

import (
	"fmt"
	"runtime"
	"sort"
	"sync"
)

func fibonacci(n int) int {
	if n < 2 {
		return n
	}
	return fibonacci(n-1) + fibonacci(n-2)
}

// It makes no call, so only a signal can take it off its thread.
func spin(rounds int) (sum uint64) {
	for round := 0; round < rounds; round++ {
		sum = sum*6364136223846793005 + uint64(round)
	}
	return sum
}

func faults(pointer *int) (recovered bool) {
	defer func() { recovered = recover() != nil }()
	return *pointer == 0
}

func main() {
	var group sync.WaitGroup
	results := make([]string, 8)
	for worker := range results {
		group.Add(1)
		go func(worker int) {
			defer group.Done()
			words := make([]string, 5000)
			for index := range words {
				words[index] = fmt.Sprint(index * 7919 % (worker + 1000))
			}
			sort.Strings(words)
			runtime.GC()
			results[worker] = fmt.Sprint(fibonacci(15+worker), spin(20000000), words[99], faults(nil))
		}(worker)
	}
	group.Wait()
	fmt.Println(results)
}
