package leaks

import (
	"example"
	"testing"
)

func TestLeaks(t *testing.T) {
	if !example.Leak() {
		t.Fatal("no device")
	}
}
