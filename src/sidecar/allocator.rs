//! Makes glibc give large blocks back at once.
//!
//! Left alone, it raises its threshold to the largest block that was ever freed. Each of a job's threads
//! then keeps several large values' worth of memory, although only one value is in use at a time.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "mallopt takes two numbers, locks for itself, and rejects bad ones")]
pub(super) fn return_large_blocks() {
    use std::ffi::c_int;

    const M_TRIM_THRESHOLD: c_int = -1;
    const M_MMAP_THRESHOLD: c_int = -3;
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    // Twice the other, as glibc itself would choose.
    mallopt(M_TRIM_THRESHOLD, 2 << 20);
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(super) fn return_large_blocks() {}
