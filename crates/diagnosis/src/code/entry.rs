//! A code, its entry in the catalogue, and the macro that declares both.

use std::borrow::Cow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A cause code. Codes are only ever added, so a reader must accept ones that it does not know.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(transparent)]
pub struct Code(pub(super) Cow<'static, str>);

/// What a code means wherever it appears.
#[derive(Debug)]
pub struct Entry {
    pub code: Code,
    pub meaning: &'static str,
    pub fix: &'static str,
}

/// Declares constants on [`Code`], and their catalogue as `ENTRIES`.
macro_rules! codes {
    ($($constant:ident = $name:literal, $meaning:literal, $fix:literal;)*) => {
        impl super::entry::Code {
            $(
                #[doc = $meaning]
                pub const $constant: Self = Self(std::borrow::Cow::Borrowed($name));
            )*
        }

        pub(super) static ENTRIES: &[super::entry::Entry] = &[
            $(super::entry::Entry { code: super::entry::Code::$constant, meaning: $meaning, fix: $fix },)*
        ];
    };
}

impl Code {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
