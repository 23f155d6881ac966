//! The parts of a report's messages that are read. ncu describes them all in `extras/FileFormat`.
//!
//! No struct here has a repeated field, since two bytes of a file could then ask for a whole entry's
//! memory. [`fields`] walks those in place. Texts are bytes, since ncu does not keep to UTF-8.

use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::fault::Fault;

/// Calls `visit` with the number and the bytes of each field that is a message or a text.
pub(super) fn fields<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u32, &'a [u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    while !message.is_empty() {
        let (number, kind) = decode_key(&mut message)?;
        if kind != WireType::LengthDelimited {
            skip_field(kind, number, &mut message, DecodeContext::default())?;
            continue;
        }
        let length = usize::try_from(decode_varint(&mut message)?).unwrap_or(usize::MAX);
        let (field, rest) = (message.split_at_checked(length))
            .ok_or_else(|| Fault::damaged("a field is longer than its message"))?;
        visit(number, field)?;
        message = rest;
    }
    Ok(())
}

/// The same for the entries of one repeated field.
pub(super) fn each<'a>(
    message: &'a [u8],
    wanted: u32,
    mut visit: impl FnMut(&'a [u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    fields(message, |number, field| match number == wanted {
        true => visit(field),
        false => Ok(()),
    })
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[derive(Message)]
pub(super) struct FileHeader {
    #[prost(uint32, tag = "1")]
    pub version: u32,
}

#[derive(Message)]
pub(super) struct BlockHeader {
    #[prost(uint32, tag = "1")]
    pub sources: u32,
    #[prost(uint32, tag = "2")]
    pub kernels: u32,
    #[prost(uint32, tag = "5")]
    pub payload_bytes: u32,
    #[prost(message, optional, tag = "6")]
    pub process: Option<Id>,
    #[prost(uint32, tag = "7")]
    pub ranges: u32,
    #[prost(uint32, tag = "8")]
    pub command_lists: u32,
    #[prost(uint32, tag = "9")]
    pub graphs: u32,
}

impl BlockHeader {
    pub const SESSION: u32 = 3;
    pub const STRINGS: u32 = 4;

    /// How many results of each kind follow the sources, in their order.
    pub fn results(&self) -> [(ResultKind, u32); 4] {
        [
            (ResultKind::Kernel, self.kernels),
            (ResultKind::Range, self.ranges),
            (ResultKind::CommandList, self.command_lists),
            (ResultKind::Graph, self.graphs),
        ]
    }
}

/// The first field of a process, a module's source or a metric.
#[derive(Clone, Copy, Message)]
pub(super) struct Id {
    #[prost(uint64, tag = "1")]
    pub id: u64,
}

/// What was measured as one. Each kind has the same parts under other numbers.
#[derive(Clone, Copy)]
pub(super) enum ResultKind {
    Kernel,
    Range,
    CommandList,
    Graph,
}

/// The numbers of a result's fields that are walked in place.
pub(super) struct Lists {
    pub metrics: u32,
    pub sections: u32,
    pub rules: u32,
    pub nvtx: u32,
    /// Those that NVTX gave to its context and its stream.
    pub nvtx_names: &'static [u32],
}

impl ResultKind {
    pub fn lists(self) -> Lists {
        let (metrics, sections, rules, nvtx, nvtx_names) = match self {
            Self::Kernel => (13, 17, 19, 21, &[26, 27][..]),
            Self::Range => (4, 7, 20, 10, &[13][..]),
            Self::CommandList => (4, 7, 21, 10, &[14, 15][..]),
            Self::Graph => (4, 7, 22, 10, &[14, 15][..]),
        };
        Lists {
            metrics,
            sections,
            rules,
            nvtx,
            nvtx_names,
        }
    }

    /// What is no kernel is named as ncu names it.
    pub fn decode(self, bytes: &[u8]) -> Result<Launch, Fault> {
        let name = match self {
            Self::Kernel => return Ok(Launch::decode(bytes)?),
            Self::Range => "range",
            Self::CommandList => "cmdlist",
            Self::Graph => "graph",
        };
        Ok(Launch {
            demangled: Some(name.into()),
            context: Place::decode(bytes)?.context,
            ..Launch::default()
        })
    }
}

#[derive(Message)]
pub(super) struct Launch {
    #[prost(bytes = "vec", tag = "5")]
    pub mangled: Vec<u8>,
    #[prost(bytes = "vec", optional, tag = "7")]
    pub demangled: Option<Vec<u8>>,
    #[prost(message, optional, tag = "10")]
    pub grid: Option<Shape>,
    #[prost(message, optional, tag = "11")]
    pub block: Option<Shape>,
    #[prost(message, optional, tag = "15")]
    pub source: Option<Id>,
    #[prost(uint32, tag = "22")]
    pub context: u32,
    #[prost(uint32, tag = "23")]
    pub stream: u32,
}

#[derive(Clone, Copy, Message)]
pub(super) struct Shape {
    #[prost(uint64, tag = "1")]
    x: u64,
    #[prost(uint64, tag = "2")]
    y: u64,
    #[prost(uint64, tag = "3")]
    z: u64,
}

impl From<Shape> for [u64; 3] {
    fn from(Shape { x, y, z }: Shape) -> Self {
        [x, y, z]
    }
}

/// Where a range, a command list or a graph ran.
#[derive(Message)]
struct Place {
    #[prost(uint32, tag = "11")]
    context: u32,
}

#[derive(Message)]
pub(super) struct Metric {
    #[prost(message, optional, tag = "2")]
    pub value: Option<Value>,
}

impl Metric {
    pub const INSTANCES: u32 = 3;
}

/// One of a metric's values, such as that for one instruction.
#[derive(Message)]
pub(super) struct Instance {
    #[prost(message, optional, tag = "1")]
    pub key: Option<Value>,
    #[prost(message, optional, tag = "2")]
    pub value: Option<Value>,
}

#[derive(Message)]
pub(super) struct Value {
    #[prost(bytes = "vec", optional, tag = "1")]
    pub text: Option<Vec<u8>>,
    #[prost(float, optional, tag = "2")]
    pub float: Option<f32>,
    #[prost(double, optional, tag = "3")]
    pub double: Option<f64>,
    #[prost(uint32, optional, tag = "4")]
    pub uint32: Option<u32>,
    #[prost(uint64, optional, tag = "5")]
    pub uint64: Option<u64>,
}

impl Value {
    pub fn integer(&self) -> Option<u64> {
        self.uint64.or(self.uint32.map(u64::from))
    }

    pub fn number(&self) -> Option<f64> {
        let whole = self.integer().map(|whole| whole as f64);
        self.double.or(self.float.map(f64::from)).or(whole)
    }
}

#[derive(Message)]
pub(super) struct Version {
    #[prost(bytes = "vec", tag = "1")]
    pub of: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub version: Vec<u8>,
}

/// Where a function was loaded.
#[derive(Message)]
pub(super) struct Relocation {
    #[prost(bytes = "vec", tag = "1")]
    pub function: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub address: u64,
}

#[derive(Message)]
pub(super) struct Rule {
    #[prost(bytes = "vec", tag = "1")]
    pub name: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub title: Vec<u8>,
}

#[derive(Message)]
pub(super) struct RuleItem {
    #[prost(message, optional, tag = "1")]
    pub message: Option<RuleMessage>,
    #[prost(message, optional, tag = "10")]
    pub speedup: Option<Speedup>,
}

#[derive(Message)]
pub(super) struct RuleMessage {
    #[prost(bytes = "vec", tag = "1")]
    pub text: Vec<u8>,
    #[prost(int32, tag = "2")]
    pub kind: i32,
    #[prost(bytes = "vec", tag = "4")]
    pub title: Vec<u8>,
}

#[derive(Message)]
pub(super) struct Speedup {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(double, optional, tag = "2")]
    pub percent: Option<f64>,
}
