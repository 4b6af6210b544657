//! Instructions are assembled and disassembled by binutils, and classified by us.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use coreglass_isa::{Category, Flow, Instruction, decode, decode_all, earliest_start, vocabulary};
use coreglass_model::event::Arch;
use coreglass_testkit::{Scratch, checker, installed, need, stdout_of};
use proptest::prelude::*;

/// Source, then class, category and extension.
const X86: &str = "
    add eax, [rbx]                 | scalar, arithmetic, BASE
    mov eax, [rbx]                 | memory, move, BASE
    lea rax, [rbx+8]               | scalar, arithmetic, BASE
    rep movsd                      | memory, string, BASE
    popcnt eax, ebx                | scalar, bit manipulation, POPCNT
    lock add [rbx], eax            | atomic, atomic, BASE
    xchg [rbx], eax                | atomic, atomic, BASE
    xchg ebx, ecx                  | scalar, move, BASE
    syscall                        | system, system, BASE
    call rax                       | branch, call, BASE
    divsd xmm0, xmm1               | scalar float, divide or root, SSE2
    cvttsd2si eax, xmm0            | scalar float, convert, SSE2
    movsd xmm0, [rax]              | memory, move, SSE2
    fsqrt                          | scalar float, divide or root, X87
    pmaxsd xmm0, xmm1              | 128-bit vector, arithmetic, SSE4_1
    vmovups ymm0, [rax]            | 256-bit vector, move, AVX
    vbroadcastss ymm0, xmm1        | 256-bit vector, shuffle, AVX2
    vfmadd231ps ymm0, ymm1, ymm2   | 256-bit vector, multiply-add, FMA
    vpaddb ymm17, ymm1, ymm2       | 256-bit vector, arithmetic, AVX512BW
    vpcmpeqd k1, zmm0, zmm1        | 512-bit vector, compare, AVX512F
    kmovw eax, k1                  | vector mask, move, AVX512F
    tdpbf16ps tmm0, tmm1, tmm2     | matrix, multiply-add, AMX_BF16
    aesenc xmm0, xmm1              | crypto, crypto, AES
    endbr64                        | nop, nop, CET_IBT";

const AARCH64: &str = "
    add x0, x1, x2                          | scalar, arithmetic, BASE
    adrp x0, .                              | scalar, arithmetic, BASE
    cmp x0, 1                               | scalar, compare, BASE
    stp x29, x30, [sp, -16]!                | memory, move, BASE
    ldr d0, [x0]                            | memory, move, BASE
    ldr q0, [x0]                            | 128-bit vector, move, BASE
    ldp q0, q1, [x0]                        | 128-bit vector, move, BASE
    ldxr x0, [x1]                           | atomic, atomic, BASE
    ldadd x0, x1, [x2]                      | atomic, atomic, LSE
    dmb ish                                 | atomic, fence, BASE
    blr x3                                  | branch, call, BASE
    svc 0                                   | system, system, BASE
    fdiv d0, d1, d2                         | scalar float, divide or root, FP
    add v0.8b, v1.8b, v2.8b                 | 64-bit vector, arithmetic, NEON
    fmla v0.4s, v1.4s, v2.4s                | 128-bit vector, multiply-add, NEON
    fmla z0.s, p0/m, z1.s, z2.s             | scalable vector, multiply-add, SVE
    ld1w {z0.s}, p0/z, [x0, z1.s, uxtw 2]   | scalable vector, gather or scatter, SVE
    whilelo p0.s, x0, x1                    | vector mask, compare, SVE
    fmopa za0.s, p0/m, p1/m, z0.s, z1.s     | matrix, multiply-add, SME
    aese v0.16b, v1.16b                     | crypto, crypto, AES";

/// Each instruction that objdump finds in a file: our decoding of its bytes, and objdump's text.
fn disassemble(arch: Arch, objdump: &Path, file: &Path) -> Vec<(Instruction, String)> {
    let listing =
        stdout_of(std::process::Command::new(objdump).args(["-d", "-w", "-j.text"]).arg(file));
    let parse = |line: &str| {
        let [address, bytes, text] = line.splitn(3, '\t').collect::<Vec<_>>()[..] else {
            return None;
        };
        let address = u64::from_str_radix(address.trim().strip_suffix(':')?, 16).unwrap();
        let word = |hex: &str| {
            u32::from_str_radix(hex, 16).unwrap().to_le_bytes()[..hex.len() / 2].to_vec()
        };
        // A program for one of Arm's two encodings may have some code in the other.
        let group = bytes.find(' ');
        if arch == Arch::Arm && group != Some(8) || arch == Arch::Thumb && group != Some(4) {
            return None;
        }
        let bytes: Vec<u8> = bytes.split_whitespace().flat_map(word).collect();
        // objdump joins `wait` to the x87 instruction after it.
        if text.starts_with('.') || (arch == Arch::X86_64 && bytes[0] == 0x9b) {
            return None;
        }
        let instruction = decode(arch, &bytes, address).unwrap_or_else(|| panic!("{line}"));
        assert_eq!(usize::from(instruction.length), bytes.len(), "{line}");
        Some((instruction, text.to_owned()))
    };
    listing.lines().filter_map(parse).collect()
}

fn check(arch: Arch, compiler: &Path, objdump: &Path, directive: &str, table: &str) {
    let scratch = Scratch::default();
    let (sources, expected): (Vec<_>, Vec<_>) =
        table.lines().filter_map(|line| line.split_once(" | ")).unzip();
    std::fs::write(scratch.path("table.s"), format!("{directive}\n{}\n", sources.join("\n")))
        .unwrap();
    stdout_of(scratch.command(compiler).args(["-c", "table.s"]));
    let describe = |(i, _): (Instruction, _)| {
        format!("{}, {}, {}", i.class.name(), i.category.name(), i.extension)
    };
    assert_eq!(
        disassemble(arch, objdump, &scratch.path("table.o"))
            .into_iter()
            .map(describe)
            .collect::<Vec<_>>(),
        expected
    );

    // A static program brings in much of the C library, vector routines included.
    let instructions =
        disassemble(arch, objdump, &scratch.build_with(compiler, "threads.c", &["-static"]));
    assert!(instructions.len() > 50_000);
    for (instruction, text) in &instructions {
        if let Flow::Branch(target) | Flow::Jump(Some(target)) | Flow::Call(Some(target)) =
            instruction.flow
        {
            assert!(text.contains(&format!("{target:x} <")), "{instruction:?} {text}");
        }
    }
    let (mnemonics, extensions) = (vocabulary::mnemonics(arch), vocabulary::extensions(arch));
    for (instruction, _) in &instructions {
        assert!(
            mnemonics.binary_search(&instruction.mnemonic).is_ok()
                && extensions.contains(&instruction.extension),
            "{instruction:?}"
        );
    }
    let other: Vec<_> = instructions
        .iter()
        .filter(|(i, _)| i.category == Category::Other)
        .map(|(i, _)| i.mnemonic)
        .collect();
    assert!(other.len() * 1000 < instructions.len(), "{other:?}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn x86_agrees_with_binutils() {
    check(
        Arch::X86_64,
        Path::new("cc"),
        &need!(installed("objdump")),
        ".intel_syntax noprefix",
        X86,
    );
}

#[test]
fn aarch64_agrees_with_binutils() {
    let (compiler, objdump) =
        (need!(checker("bin/aarch64-cc")), need!(checker("bin/aarch64-objdump")));
    check(Arch::Aarch64, &compiler, &objdump, ".arch armv9-a+crypto+sme", AARCH64);
}

/// What objdump's words say that an instruction does to the flow of control.
fn flow_in(text: &str) -> &'static str {
    let (mnemonic, operands) = text.split_once('\t').unwrap_or((text, ""));
    let conditions = "eq ne cs cc mi pl vs vc hi ls ge lt gt le";
    let stem = mnemonic.split('.').next().unwrap();
    let is = |name: &str| {
        stem.strip_prefix(name).is_some_and(|suffix| {
            suffix.is_empty() || conditions.split(' ').any(|one| one == suffix)
        })
    };
    let writes_pc = operands.starts_with("pc,") || operands.contains("pc}") && !is("push");
    // RISC-V's second link register is t0.
    let is_link = ["lr", "t0", "pc, lr"].contains(&operands);
    let is_branch = "beqz bnez bltz bgez blez bgtz bltu bgeu bgtu bleu cbz cbnz";
    if ["bl", "blx", "jal", "jalr"].into_iter().any(is) {
        "call"
    } else if is("ret")
        || (is("bx") || is("jr") || writes_pc) && is_link
        || writes_pc && (is("pop") || operands.contains("sp"))
    {
        "return"
    } else if writes_pc
        || ["b", "bx", "j", "jr", "tbb", "tbh"].into_iter().chain(is_branch.split(' ')).any(is)
    {
        "jump"
    } else {
        "next"
    }
}

#[test]
fn firmware_flows_as_binutils_says() {
    for (arch, tools, flags) in [
        (Arch::Thumb, "arm-none-eabi", "-mthumb -march=armv7e-m+fp -mfloat-abi=hard"),
        (Arch::Thumb, "arm-none-eabi", "-mthumb -march=armv6s-m"),
        (Arch::Arm, "arm-none-eabi", "-marm -march=armv5te+fp -mfloat-abi=hard"),
        (Arch::Riscv32, "riscv64-unknown-elf", "-march=rv32imafc -mabi=ilp32f"),
        (Arch::Riscv64, "riscv64-unknown-elf", "-march=rv64imac -mabi=lp64"),
    ] {
        let tool = |name| checker(&format!("debian/root/usr/bin/{tools}-{name}"));
        let (scratch, objdump) = (Scratch::default(), need!(tool("objdump")));
        let all_of_libgcc = "-nostdlib -Wl,-e0,--whole-archive,--unresolved-symbols=ignore-all,-zmuldefs,--noinhibit-exec -lgcc";
        stdout_of(
            scratch
                .command(need!(tool("gcc")))
                .args(flags.split(' '))
                .args(all_of_libgcc.split(' ')),
        );
        let instructions = disassemble(arch, &objdump, &scratch.path("a.out"));
        assert!(instructions.len() > 10_000, "{flags}");
        for (instruction, text) in &instructions {
            let (flow, target) = match instruction.flow {
                Flow::Call(target) => ("call", target),
                Flow::Return => ("return", None),
                Flow::Branch(target) => ("jump", Some(target)),
                Flow::Jump(target) => ("jump", target),
                Flow::Next | Flow::Trap => ("next", None),
            };
            let has_target = target.is_none_or(|target| text.contains(&format!("{target:x} <")));
            assert!(flow == flow_in(text) && has_target, "{instruction:?} {text}");
        }
    }
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(2000))]

    #[test]
    fn any_bytes_decode_in_step_from_the_earliest_start(bytes: Vec<u8>, arm: bool) {
        let arch = if arm { Arch::Aarch64 } else { Arch::X86_64 };
        let rest = &bytes[earliest_start(arch, &bytes)..];
        let length: usize = decode_all(arch, rest, 0).map(|instruction| usize::from(instruction.length)).sum();
        prop_assert_eq!(length, rest.len());
    }
}
