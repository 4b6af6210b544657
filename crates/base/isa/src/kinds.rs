//! The ways of grouping instructions that hold on every architecture.

/// Which part of the CPU an instruction exercises: the grouping that a person can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// Integer work on one value, with or without a memory operand.
    Scalar,
    /// Floating-point work on one value.
    ScalarFloat,
    /// Work on a vector register, its loads and stores included.
    Vector(Width),
    /// Work on a vector mask or predicate register.
    VectorMask,
    /// AMX or SME.
    Matrix,
    /// A scalar load, store, push, pop, prefetch or block copy.
    Memory,
    /// A jump, call or return.
    Branch,
    /// An atomic operation or a fence.
    Atomic,
    /// AES, SHA and the like.
    Crypto,
    /// A system call or other work on the machine's state.
    System,
    /// Padding and hints.
    Nop,
    /// It ran in a guest, and no decoder knows it.
    Unknown,
}

impl Class {
    /// Derives the class from what an architecture's decoder found.
    pub(crate) fn of(category: Category, width: Width, float: bool, memory: bool) -> Self {
        match (category, width) {
            (Category::Nop, _) => Self::Nop,
            (Category::System, _) => Self::System,
            (Category::Atomic | Category::Fence, _) => Self::Atomic,
            (Category::Crypto, _) => Self::Crypto,
            (Category::Branch | Category::Jump | Category::Call | Category::Return, _) => {
                Self::Branch
            }
            (_, Width::Tile) => Self::Matrix,
            (_, Width::Mask) => Self::VectorMask,
            (Category::Stack | Category::String | Category::Cache, _) => Self::Memory,
            (Category::Move, Width::Scalar) if memory => Self::Memory,
            (_, Width::Scalar) if float => Self::ScalarFloat,
            (_, Width::Scalar) => Self::Scalar,
            _ => Self::Vector(width),
        }
    }

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::ScalarFloat => "scalar float",
            Self::Vector(Width::Bits64) => "64-bit vector",
            Self::Vector(Width::Bits128) => "128-bit vector",
            Self::Vector(Width::Bits256) => "256-bit vector",
            Self::Vector(Width::Bits512) => "512-bit vector",
            Self::Vector(_) => "scalable vector",
            Self::VectorMask => "vector mask",
            Self::Matrix => "matrix",
            Self::Memory => "memory",
            Self::Branch => "branch",
            Self::Atomic => "atomic",
            Self::Crypto => "crypto",
            Self::System => "system",
            Self::Nop => "nop",
            Self::Unknown => "[unknown]",
        }
    }
}

/// How much data an instruction works on at once. Wider sorts later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Width {
    /// One value, in whichever register.
    Scalar,
    /// A mask or predicate register.
    Mask,
    /// MMX, or half a NEON register.
    Bits64,
    /// SSE or NEON.
    Bits128,
    /// AVX.
    Bits256,
    /// AVX-512.
    Bits512,
    /// SVE, whose length depends on the CPU.
    Scalable,
    /// A matrix tile.
    Tile,
}

impl Width {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Mask => "mask",
            Self::Bits64 => "64-bit",
            Self::Bits128 => "128-bit",
            Self::Bits256 => "256-bit",
            Self::Bits512 => "512-bit",
            Self::Scalable => "scalable",
            Self::Tile => "tile",
        }
    }
}

macro_rules! categories {
    ($($variant:ident $name:literal,)*) => {
        /// What an instruction does, whatever its width.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Category {
            $(#[doc = concat!("Reported as `", $name, "`.")] $variant,)*
        }

        impl Category {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

categories! {
    Move "move",
    Arithmetic "arithmetic",
    Multiply "multiply",
    MultiplyAdd "multiply-add",
    Divide "divide or root",
    Logic "logic",
    Shift "shift",
    Bits "bit manipulation",
    Compare "compare",
    Select "select",
    Convert "convert",
    Shuffle "shuffle",
    Gather "gather or scatter",
    Stack "stack",
    String "string",
    Cache "cache control",
    Branch "conditional branch",
    Jump "jump",
    Call "call",
    Return "return",
    Atomic "atomic",
    Fence "fence",
    Crypto "crypto",
    System "system",
    Nop "nop",
    Other "other",
}

/// Categories by mnemonic. Each entry lists names, or prefixes that end in `*`; the first match wins.
pub(crate) type CategoryRules = [(Category, &'static str)];

impl Category {
    pub(crate) fn by_rules(rules: &CategoryRules, mnemonic: &str) -> Option<Self> {
        let matches = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => mnemonic.starts_with(prefix),
            None => mnemonic == pattern,
        };
        let rule = rules.iter().find(|(_, patterns)| patterns.split_whitespace().any(matches));
        rule.map(|&(category, _)| category)
    }

    /// The category that follows from where an instruction sends execution, if any does.
    pub(crate) fn of_flow(flow: crate::Flow) -> Option<Self> {
        use crate::Flow;
        match flow {
            Flow::Next => None,
            Flow::Branch(_) => Some(Self::Branch),
            Flow::Jump(_) => Some(Self::Jump),
            Flow::Call(_) => Some(Self::Call),
            Flow::Return => Some(Self::Return),
            Flow::Trap => Some(Self::System),
        }
    }
}
