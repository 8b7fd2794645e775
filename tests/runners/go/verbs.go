package example

// #cgo LDFLAGS: -libverbs
// #include <infiniband/verbs.h>
import "C"

// Leak opens a device and never closes it. It says whether there was one.
func Leak() bool {
	return C.ibv_open_device(*C.ibv_get_device_list(nil)) != nil
}
