//! The phases of a session's life, and of each member's.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Phase {
    #[default]
    Pending,
    Starting,
    Profiling,
    Releasing,
    Succeeded,
    Failed,
    Cancelled,
}

impl Phase {
    pub const ALL: [Self; 7] = [
        Self::Pending,
        Self::Starting,
        Self::Profiling,
        Self::Releasing,
        Self::Succeeded,
        Self::Failed,
        Self::Cancelled,
    ];

    pub fn is_final(self) -> bool {
        self >= Self::Succeeded
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}
