//! What the test programs do with NVIDIA's real libcuda, which compiles their kernels from PTX.

#![allow(unsafe_code)]

pub mod nvtx;

use std::ffi::{CString, c_void};

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::result as cuda;
use cudarc::driver::sys::{self, CUctx_flags, CUdeviceptr, CUfunction, CUgraphExec, CUstream};

pub const KERNELS: [&str; 3] = ["fill", "scale", "shift"];
/// Named as NCCL's are, which a session must leave out.
pub const ALL_REDUCE: &str = "ncclDevKernel_AllReduce_Sum_f32_RING_LL";
const THREADS: u32 = 32;

/// A context on one GPU, current in the thread that made it.
pub struct Context {
    pub uuid: String,
    kernels: Vec<(String, CUfunction)>,
    buffer: CUdeviceptr,
}

/// Each thread changes one number.
fn ptx(name: &str, operation: &str) -> String {
    format!(
        ".visible .entry {name}(.param .u64 data) {{
            .reg .u64 %address, %offset; .reg .u32 %thread; .reg .f32 %value;
            ld.param.u64 %address, [data]; cvta.to.global.u64 %address, %address;
            mov.u32 %thread, %tid.x; mul.wide.u32 %offset, %thread, 4;
            add.u64 %address, %address, %offset; ld.global.f32 %value, [%address];
            {operation}, 2.0; st.global.f32 [%address], %value; ret;
        }}\n"
    )
}

impl Context {
    pub fn on(ordinal: usize) -> Result<Self> {
        Self::with_kernels(ordinal, &[&KERNELS[..], &[ALL_REDUCE]].concat())
    }

    pub fn with_kernels(ordinal: usize, names: &[&str]) -> Result<Self> {
        Self::new(ordinal, names, true)
    }

    /// Not the GPU's primary context, which most programs share with CUDA's runtime.
    pub fn of_its_own(ordinal: usize, names: &[&str]) -> Result<Self> {
        Self::new(ordinal, names, false)
    }

    fn new(ordinal: usize, names: &[&str], is_primary: bool) -> Result<Self> {
        if std::env::var_os("OWN_TMPDIR").is_some() {
            let own = std::env::temp_dir().join(format!("own-{}", std::process::id()));
            std::fs::create_dir_all(&own)?;
            // SAFETY: CUDA has started no thread yet, and ours read no variable meanwhile.
            unsafe { std::env::set_var("TMPDIR", own) };
        }
        // SAFETY: this loads the driver's library, whose initialisers are sound to run.
        ensure!(unsafe { sys::is_culib_present() }, "there is no libcuda");
        cuda::init().context("cuInit failed")?;
        let device = cuda::device::get(ordinal as i32).context("no such GPU")?;
        let add = "add.f32 %value, %value";
        let operations = ["mov.f32 %value", "mul.f32 %value, %value", add, add];
        let names = || names.iter().copied();
        let entries: String = names()
            .zip(operations.into_iter().cycle())
            .map(|(name, it)| ptx(name, it))
            .collect();
        let text = CString::new(format!(
            ".version 6.0\n.target sm_70\n.address_size 64\n{entries}"
        ))?;
        // SAFETY: each handle comes from a call before it and is never released, and the PTX ends
        // in a zero byte.
        unsafe {
            // Waiting by spinning would starve the simulated GPU's thread.
            let flags = CUctx_flags::CU_CTX_SCHED_YIELD as u32;
            if is_primary {
                sys::cuDevicePrimaryCtxSetFlags_v2(device, flags).result()?;
                cuda::ctx::set_current(cuda::primary_ctx::retain(device).context("no context")?)?;
            } else {
                sys::cuCtxCreate_v2(&mut std::ptr::null_mut(), flags, device).result()?;
            }
            let module = cuda::module::load_data(text.as_ptr().cast())?;
            let function = |name: &str| {
                Ok((
                    name.to_owned(),
                    cuda::module::get_function(module, CString::new(name)?)?,
                ))
            };
            let bytes = cuda::device::get_uuid(device)?.bytes.map(|byte| byte as u8);
            let mut uuid = format!("GPU-{:032x}", u128::from_be_bytes(bytes));
            [12, 17, 22, 27]
                .into_iter()
                .for_each(|at| uuid.insert(at, '-'));
            Ok(Self {
                uuid,
                kernels: names().map(function).collect::<Result<_>>()?,
                buffer: cuda::malloc_sync(THREADS as usize * size_of::<f32>())?,
            })
        }
    }

    /// Runs a kernel, and waits for it.
    pub fn launch(&self, name: &str) -> Result<()> {
        self.launch_blocks(name, 1)
    }

    pub fn launch_blocks(&self, name: &str, blocks: u32) -> Result<()> {
        self.enqueue(name, blocks, cuda::stream::null())?;
        cuda::ctx::synchronize().with_context(|| format!("{name} failed"))
    }

    /// Of its kernels after the first, in a row.
    pub fn graph(&self) -> Result<CUgraphExec> {
        let stream = cuda::stream::create(cuda::stream::StreamKind::NonBlocking)?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        let mut graph = std::ptr::null_mut();
        // SAFETY: each handle comes from a call before it.
        unsafe {
            cuda::stream::begin_capture(stream, mode)?;
            for (name, _) in self.kernels.iter().skip(1) {
                self.enqueue(name, 1, stream)?;
            }
            let captured = cuda::stream::end_capture(stream)?;
            sys::cuGraphInstantiateWithFlags(&mut graph, captured, 0).result()?;
        }
        Ok(graph)
    }

    pub fn launch_graph(&self, graph: CUgraphExec) -> Result<()> {
        // SAFETY: no graph is ever released.
        unsafe { sys::cuGraphLaunch(graph, cuda::stream::null()) }.result()?;
        cuda::ctx::synchronize().context("the graph failed")
    }

    fn enqueue(&self, name: &str, blocks: u32, stream: CUstream) -> Result<()> {
        let kernel = self.kernels.iter().find(|(known, _)| *known == name);
        let (function, mut buffer) = (kernel.context("no such kernel")?.1, self.buffer);
        let mut parameters = [(&raw mut buffer).cast::<c_void>()];
        let (grid, block) = ((blocks, 1, 1), (THREADS, 1, 1));
        // SAFETY: the kernel takes one pointer, to a number for each of a block's threads.
        unsafe { cuda::launch_kernel(function, grid, block, 0, stream, &mut parameters) }
            .with_context(|| format!("{name} failed"))
    }

    /// The same from a thread of its own.
    pub fn launch_from_thread(&self, name: &str) -> Result<()> {
        struct Shared<'a>(&'a Context, sys::CUcontext);
        // SAFETY: CUDA's handles may be used in any thread.
        unsafe impl Sync for Shared<'_> {}
        let shared = &Shared(self, cuda::ctx::get_current()?.context("no context")?);
        let launch = move || {
            // SAFETY: the context is never released.
            unsafe { cuda::ctx::set_current(shared.1) }?;
            shared.0.launch(name)
        };
        let ended = std::thread::scope(|scope| scope.spawn(launch).join());
        ended.ok().context("the thread panicked")?
    }

    /// `cuProfilerStart` or `cuProfilerStop`.
    pub fn set_profiling(&self, on: bool) -> Result<()> {
        // SAFETY: both only need a current context.
        let status = unsafe {
            if on {
                sys::cuProfilerStart()
            } else {
                sys::cuProfilerStop()
            }
        };
        Ok(status.result()?)
    }
}
