// Goroutines that check their own work, and are preempted by signals, until there is a file named "stop".
package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"time"
)

func digest() [32]byte {
	bytes := make([]byte, 1<<18)
	for i := range bytes {
		bytes[i] = byte(i * i % 251)
	}
	return sha256.Sum256(bytes)
}

func main() {
	expected := digest()
	for i := 0; i < 3; i++ {
		go func() {
			for digest() == expected {
				time.Sleep(time.Millisecond)
			}
			os.Exit(9)
		}()
	}
	fmt.Println("ready")
	for _, err := os.Stat("stop"); err != nil; _, err = os.Stat("stop") {
		time.Sleep(5 * time.Millisecond)
	}
	fmt.Println("ok")
}
