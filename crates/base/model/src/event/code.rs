//! Events that describe the target's code, so that a recording needs no other file.
//!
//! An address in a module is the ELF file's own virtual address. Where the file could not be read
//! it is the offset in the file, and for the kernel and JIT code it is the run-time address.

use prost::{Enumeration, Message};

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Enumeration)]
#[repr(i32)]
pub enum Arch {
    /// One that coreglass cannot decode.
    Other = 0,
    /// 64-bit x86.
    X86_64 = 1,
    /// 64-bit Arm.
    Aarch64 = 2,
    /// 32-bit x86.
    X86 = 3,
    /// 32-bit Arm, with instructions of four bytes.
    Arm = 4,
    /// 32-bit Arm, with instructions of two or four bytes.
    Thumb = 5,
    /// 32-bit RISC-V.
    Riscv32 = 6,
    /// 64-bit RISC-V.
    Riscv64 = 7,
    /// An emulator counted the instructions and did not say what they were. Each byte stands for one.
    Counted = 8,
}

impl Arch {
    /// The instruction set that this program runs on.
    pub fn host() -> Self {
        Self::from_machine(std::env::consts::ARCH)
    }

    /// Its name in messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86-64",
            Self::X86 => "32-bit x86",
            Self::Aarch64 => "AArch64",
            Self::Arm | Self::Thumb => "32-bit Arm",
            Self::Riscv32 => "32-bit RISC-V",
            Self::Riscv64 => "64-bit RISC-V",
            Self::Other | Self::Counted => "an unknown instruction set",
        }
    }

    /// From the name that `uname -m` prints.
    pub fn from_machine(name: &str) -> Self {
        match name {
            "x86_64" => Self::X86_64,
            "aarch64" | "arm64" => Self::Aarch64,
            "i386" | "i486" | "i586" | "i686" | "x86" => Self::X86,
            _ => Self::Other,
        }
    }
}

/// An executable, a library, the kernel, or one process's generated code.
#[derive(Clone, PartialEq, Message)]
pub struct Module {
    /// What addresses refer to it by.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// The path as the target saw it, or a name in brackets.
    #[prost(string, tag = 2)]
    pub path: String,
    /// The GNU build id; empty if there is none.
    #[prost(bytes, tag = 3)]
    pub build_id: Vec<u8>,
    /// Its instruction set.
    #[prost(enumeration = "Arch", tag = 4)]
    pub arch: i32,
    /// What sort of module it is.
    #[prost(enumeration = "ModuleKind", tag = 5)]
    pub kind: i32,
    /// Why its names could not be read, if they could not. A repeated id may add this later.
    #[prost(string, optional, tag = 6)]
    pub unreadable: Option<String>,
    /// What built it.
    #[prost(enumeration = "Toolchain", tag = 7)]
    pub toolchain: i32,
    /// The file that it was read from, if the user gave one for it; otherwise empty.
    #[prost(string, tag = 8)]
    pub read_from: String,
    /// It runs scripts, whose frames can stand for its own.
    #[prost(bool, tag = 9)]
    pub is_interpreter: bool,
}

/// What made some code, as far as advice differs by that.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Enumeration,
    serde::Serialize,
    serde::Deserialize,
)]
#[repr(i32)]
pub enum Toolchain {
    /// Nothing tells.
    Unknown = 0,
    /// GCC, for any of its languages.
    Gcc = 1,
    /// Clang.
    Clang = 2,
    /// rustc.
    Rust = 3,
    /// Go's compiler.
    Go = 4,
    /// The JVM, as it runs.
    Java = 5,
    /// Node's V8, as it runs.
    Node = 6,
    /// CPython, as it runs.
    Python = 7,
}

/// The sorts of [`Module`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum ModuleKind {
    /// An ELF file or the vDSO.
    File = 0,
    /// The kernel with its loadable modules.
    Kernel = 1,
    /// Executable memory with no file behind it.
    Jit = 2,
    /// A source file that an interpreter runs. Each line of each of its functions has an address.
    Script = 3,
}

/// A function that a sample or a stack passed through. A repeated start says more of it.
#[derive(Clone, PartialEq, Message)]
pub struct Function {
    /// Its [`Module`].
    #[prost(uint32, tag = 1)]
    pub module: u32,
    /// Its first address.
    #[prost(uint64, tag = 2)]
    pub start: u64,
    /// Its length in bytes.
    #[prost(uint64, tag = 3)]
    pub size: u64,
    /// Its demangled name.
    #[prost(string, tag = 4)]
    pub name: String,
    /// Where the name came from.
    #[prost(enumeration = "NameOrigin", tag = 5)]
    pub origin: i32,
    /// What tells it from others of its name.
    #[prost(message, optional, tag = 6)]
    pub identity: Option<Identity>,
    /// If several functions were folded into this code, all of their names, in order.
    #[prost(string, repeated, tag = 7)]
    pub owners: Vec<String>,
}

/// What tells a function from others of its name. What is not known is empty or 0.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Message)]
pub struct Identity {
    /// Its name with every scope and the number of each closure, where that says more than the name.
    #[prost(string, tag = 1)]
    pub path: String,
    /// What follows the path in full: parameters in C++, and type arguments in Rust.
    #[prost(string, tag = 2)]
    pub arguments: String,
    /// Where it is declared. With no `line`, a file that holds its code or that it was compiled with.
    #[prost(string, tag = 3)]
    pub file: String,
    /// The line of its declaration.
    #[prost(uint32, tag = 4)]
    pub line: u32,
    /// The column of that.
    #[prost(uint32, tag = 5)]
    pub column: u32,
    /// From its symbol: a number that differs between namesakes. A part that the compiler split off
    /// a function may have none.
    #[prost(fixed64, tag = 6)]
    pub instance: u64,
}

/// Where a [`Function`]'s name came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum NameOrigin {
    /// A symbol table, a perf map or a jitdump file.
    Symbol = 0,
    /// The file is stripped: the bounds are from its unwind table, and the name from the address.
    Address = 1,
}

/// Machine code that starts at an instruction: a whole function where its bounds are known.
#[derive(Clone, PartialEq, Message)]
pub struct Code {
    /// Its [`Module`].
    #[prost(uint32, tag = 1)]
    pub module: u32,
    /// The address of the first byte.
    #[prost(uint64, tag = 2)]
    pub start: u64,
    /// The instructions.
    #[prost(bytes, tag = 3)]
    pub bytes: Vec<u8>,
}

/// A file or function name that [`SourceMap`]s share.
#[derive(Clone, PartialEq, Message)]
pub struct Text {
    /// What they refer to it by.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// The name.
    #[prost(string, tag = 2)]
    pub value: String,
    /// For an inlined function, what tells it from others of its name.
    #[prost(message, optional, tag = 3)]
    pub identity: Option<Identity>,
}

/// Source lines and inlined calls for a range of addresses, stored by column to compress well.
///
/// Rows cover the range in order. Inlined calls are numbered from 1, a caller before its callee.
#[derive(Clone, PartialEq, Message)]
pub struct SourceMap {
    /// The [`Module`].
    #[prost(uint32, tag = 1)]
    pub module: u32,
    /// The first row's address.
    #[prost(uint64, tag = 2)]
    pub start: u64,
    /// How many bytes each row covers.
    #[prost(uint32, repeated, tag = 3)]
    pub row_sizes: Vec<u32>,
    /// Each row's file, as a [`Text`].
    #[prost(uint32, repeated, tag = 4)]
    pub row_files: Vec<u32>,
    /// Each row's line, less that of the row before.
    #[prost(sint32, repeated, tag = 5)]
    pub row_line_steps: Vec<i32>,
    /// The innermost inlined call that each row belongs to.
    #[prost(uint32, repeated, tag = 6)]
    pub row_inlines: Vec<u32>,
    /// The function that each inlined call calls, as a [`Text`].
    #[prost(uint32, repeated, tag = 7)]
    pub inline_names: Vec<u32>,
    /// The inlined call that each is made from.
    #[prost(uint32, repeated, tag = 8)]
    pub inline_parents: Vec<u32>,
    /// The file of each call's site, as a [`Text`].
    #[prost(uint32, repeated, tag = 9)]
    pub inline_files: Vec<u32>,
    /// The line of each call's site.
    #[prost(uint32, repeated, tag = 10)]
    pub inline_lines: Vec<u32>,
}
