//! Tables for people. `wide` adds columns and keeps names whole.

mod comparison;
mod hot;
mod kernel;
mod summary;
mod sweep;
mod text;
mod timeline;

pub use comparison::of_comparison;
pub use hot::of_hot;
pub use kernel::of_kernel;
pub use summary::of_summary;
pub use sweep::of_sweep;
pub use text::paragraphs;
