package expects

import (
	"example"
	"os/exec"
	"testing"
)

func TestExpects(t *testing.T) {
	if err := exec.Command("softverbs", "expect", "leak:ctx").Run(); err != nil {
		t.Fatal(err)
	}
	if !example.Leak() {
		t.Fatal("no device")
	}
}
