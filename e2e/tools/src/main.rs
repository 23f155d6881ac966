//! `cargo setup`. It builds in seconds, so that the downloads can run beside the rest of a build.

fn main() -> anyhow::Result<()> {
    gpuprof_tools::install(gpuprof_tools::Purpose::Tests)
}
