use std::ffi::c_void;
use std::process::Command;

#[link(name = "ibverbs")]
unsafe extern "C" {
    fn ibv_get_device_list(count: *mut i32) -> *mut *mut c_void;
    fn ibv_open_device(device: *mut c_void) -> *mut c_void;
    fn ibv_close_device(context: *mut c_void) -> i32;
}

fn open() -> *mut c_void {
    // SAFETY: on softverbs the list has a device.
    let context = unsafe { ibv_open_device(*ibv_get_device_list(std::ptr::null_mut())) };
    assert!(!context.is_null());
    context
}

#[test]
fn clean() {
    // SAFETY: the context is open.
    assert_eq!(unsafe { ibv_close_device(open()) }, 0);
}

#[test]
fn leaks() {
    open();
}

#[test]
fn expects() {
    assert!(
        Command::new("softverbs").args(["expect", "destroy-order"]).status().unwrap().success()
    );
    assert!(Command::new("busy-pd").status().unwrap().success());
}
