//! What every preloaded library needs: a panic handler, and a little of the C library as it is on 64-bit Linux.

// No library uses all of it, and a crate that lints two libraries has it twice.
#![allow(dead_code, clashing_extern_declarations)]

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::ptr::{null, null_mut};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

pub const EAGAIN: c_int = 11;
pub const F_SETLK: c_int = 6;
pub const F_SETLKW: c_int = 7;
pub const O_CLOEXEC: c_int = 0o2_000_000;
pub const O_CREAT: c_int = 0o100;
pub const O_EXCL: c_int = 0o200;
pub const O_NOFOLLOW: c_int = if cfg!(target_arch = "aarch64") {
    0o100_000
} else {
    0o400_000
};
pub const O_RDWR: c_int = 2;
pub const PR_SET_NAME: c_int = 15;
const PATH_MAX: usize = 4096;
const PT_LOAD: u32 = 1;
const RTLD_LAZY: c_int = 1;
const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;
const SIG_SETMASK: c_int = 2;

pub type Routine = extern "C" fn(*mut c_void) -> *mut c_void;
pub type CreateThread =
    unsafe extern "C" fn(*mut usize, *const c_void, Routine, *mut c_void) -> c_int;
type Signals = [u64; 16];

/// The start of `dl_phdr_info`.
#[repr(C)]
struct Library {
    base: usize,
    path: *const c_char,
    segments: *const Segment,
    count: u16,
}

/// `Elf64_Phdr`.
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

/// An address, and the path of the library that holds it.
#[repr(C)]
struct Search(usize, *const c_char);

unsafe extern "C" {
    pub static mut environ: *const *const c_char;
    pub safe fn _exit(code: c_int) -> !;
    safe fn abort() -> !;
    fn access(path: *const c_char, mode: c_int) -> c_int;
    pub safe fn alarm(seconds: c_uint) -> c_uint;
    pub fn close(fd: c_int) -> c_int;
    pub fn creat(path: *const c_char, mode: c_uint) -> c_int;
    fn dl_iterate_phdr(
        visit: extern "C" fn(&Library, usize, &mut Search) -> c_int,
        search: &mut Search,
    ) -> c_int;
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    pub fn dup3(fd: c_int, to: c_int, flags: c_int) -> c_int;
    pub fn fchmod(fd: c_int, mode: c_uint) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub fn fork() -> c_int;
    pub fn getenv(name: *const c_char) -> *const c_char;
    pub safe fn getpid() -> c_int;
    pub safe fn getppid() -> c_int;
    pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    pub safe fn pipe(ends: &mut [c_int; 2]) -> c_int;
    pub fn prctl(option: c_int, ...) -> c_int;
    fn pthread_detach(thread: usize) -> c_int;
    safe fn pthread_self() -> usize;
    safe fn pthread_sigmask(how: c_int, new: &Signals, old: Option<&mut Signals>) -> c_int;
    pub fn read(fd: c_int, bytes: *mut c_void, count: usize) -> isize;
    fn readlink(path: *const c_char, target: *mut u8, size: usize) -> isize;
    pub fn snprintf(text: *mut c_char, size: usize, format: *const c_char, ...) -> c_int;
    safe fn usleep(micros: u32) -> c_int;
    pub fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    fn write(fd: c_int, bytes: *const c_void, count: usize) -> isize;
}

#[cfg(not(test))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}

/// It ends in a zero byte.
pub struct Path([u8; PATH_MAX]);

impl Path {
    pub const EMPTY: Self = Self([0; PATH_MAX]);

    /// None if they are too long together.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let mut path = [0; PATH_MAX];
        let mut places = path.iter_mut();
        for byte in parts.into_iter().flatten().chain(&[0]) {
            *places.next()? = *byte;
        }
        Some(Self(path))
    }

    /// The kernel's name for the file.
    pub fn of_descriptor(fd: c_int) -> Option<Self> {
        let (mut link, format) = (Self::EMPTY, c"/proc/thread-self/fd/%d");
        // SAFETY: the format fits its argument, and the buffer is as long as is said.
        unsafe { snprintf(link.0.as_mut_ptr().cast(), PATH_MAX, format.as_ptr(), fd) };
        link.target()
    }

    /// Where this link leads.
    pub fn target(&self) -> Option<Self> {
        let mut target = [0; PATH_MAX];
        // SAFETY: the path ends in a zero byte, and the target keeps its last one.
        let length = unsafe { readlink(self.as_ptr(), target.as_mut_ptr(), PATH_MAX - 1) };
        (length > 0).then_some(Self(target))
    }

    pub fn as_ptr(&self) -> *const c_char {
        self.0.as_ptr().cast()
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    pub fn exists(&self) -> bool {
        // SAFETY: the path ends in a zero byte.
        unsafe { access(self.as_ptr(), 0) == 0 }
    }

    /// A POSIX lock, since a child does not inherit that kind. Returns the descriptor for [`unlock`].
    pub fn lock_shared(&self) -> Option<c_int> {
        // A `struct flock` of zeros asks for a read lock on the whole file.
        let whole = [0_u64; 4];
        // SAFETY: the path ends in a zero byte, and `whole` is as large as the struct.
        unsafe {
            let fd = open(self.as_ptr(), O_CLOEXEC);
            // It fails only for a signal, while the loading's end holds the lock. That needs no lock of ours.
            fcntl(fd, F_SETLKW, &raw const whole);
            (fd >= 0).then_some(fd)
        }
    }
}

pub fn unlock(fd: c_int) {
    // SAFETY: the descriptor is from `lock_shared`, and is closed once.
    unsafe { close(fd) };
}

/// `dladdr` would wait for the loader's lock, which a constructor may hold while it waits for this thread.
pub fn library_of(function: *const c_void) -> Option<&'static CStr> {
    extern "C" fn visit(library: &Library, _: usize, search: &mut Search) -> c_int {
        // SAFETY: the loader gives this many segments.
        let mut segments =
            (0..library.count).map(|at| unsafe { &*library.segments.add(at.into()) });
        let offset = search.0.wrapping_sub(library.base);
        let is_here =
            segments.any(|it| it.kind == PT_LOAD && offset.wrapping_sub(it.address) < it.size);
        if is_here {
            search.1 = library.path;
        }
        is_here.into()
    }
    let mut search = Search(function as usize, null());
    // SAFETY: the path lives as long as its library, whose code runs or is about to.
    unsafe {
        dl_iterate_phdr(visit, &mut search);
        (!search.1.is_null()).then(|| CStr::from_ptr(search.1))
    }
}

/// The function that ours of the same name stands in front of.
pub struct Next(&'static CStr, AtomicPtr<c_void>);

impl Next {
    pub const fn new(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(null_mut()))
    }

    /// Null if there is none. The first call must not come from a signal's handler or a forked child.
    pub fn get(&self) -> *mut c_void {
        if self.1.load(Relaxed).is_null() {
            // SAFETY: the name is a C string.
            self.1
                .store(unsafe { dlsym(RTLD_NEXT, self.0.as_ptr()) }, Relaxed);
        }
        self.1.load(Relaxed)
    }
}

/// A function of a library, which is loaded if it was not. Null if there is none.
pub fn function_of(library: &CStr, name: &CStr) -> *mut c_void {
    // SAFETY: both are C strings, and no null is passed on. Callers name only NVIDIA's libraries.
    unsafe {
        let library = dlopen(library.as_ptr(), RTLD_LAZY);
        if library.is_null() {
            return null_mut();
        }
        dlsym(library, name.as_ptr())
    }
}

/// The same for the library that an environment variable names.
pub fn named_by(variable: &CStr, name: &CStr) -> *mut c_void {
    // SAFETY: a variable's value is a C string, which is used at once.
    unsafe {
        let path = getenv(variable.as_ptr());
        if path.is_null() {
            return null_mut();
        }
        function_of(CStr::from_ptr(path), name)
    }
}

pub fn with_signals_blocked<T>(act: impl FnOnce() -> T) -> T {
    let mut before = Signals::default();
    pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], Some(&mut before));
    let result = act();
    pthread_sigmask(SIG_SETMASK, &before, None);
    result
}

pub fn detach() {
    // SAFETY: only our own thread calls this, and nobody joins it.
    unsafe { pthread_detach(pthread_self()) };
}

pub fn sleep(millis: u32) {
    usleep(millis.saturating_mul(1000));
}

pub fn complain(line: &str) {
    // SAFETY: the line has that many bytes.
    unsafe { write(2, line.as_ptr().cast(), line.len()) };
}
