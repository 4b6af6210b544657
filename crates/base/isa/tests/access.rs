//! Addresses from sampled registers, for code that binutils assembles.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use coreglass_isa::access::{State, Suspect, is_sweep};
use coreglass_isa::{Registers, decode_all};
use coreglass_model::event::Arch;
use coreglass_testkit::{Scratch, checker, need, stdout_of};
use proptest::prelude::*;

const CODE: u64 = 0x10_0000;
/// The bytes of random code in a case.
const ROOM: usize = 1024;

/// Code, where `@` is the sampled instruction, and what must be found. The register with DWARF number
/// N holds (N + 1) * 0x1000: rax 0x1000, rdx 0x2000, rcx 0x3000, rbx 0x4000, rsi 0x5000, rdi 0x6000,
/// rsp 0x8000.
const X86: &str = "
    mov eax, [rbx+rcx*4+8]; @                        | Computed 0x10008 4 load
    mov [rdi], dl; @                                 | Computed 0x6000 1 store
    lock add qword ptr [rsi], 1; @                   | Computed 0x5000 8 load store
    vmovups ymm0, [rdx-32]; @                        | Computed 0x1fe0 32 load
    mov eax, [rip+0x100]; @                          | Computed 0x100206 4 load
    push rbx; @                                      | Computed 0x8000 8 store
    pop rbx; @                                       | Computed 0x7ff8 8 load
    lea rax, [rbx+rdx]; mov rax, [rax+8]; @          | Computed 0x6008 8 load
    1: @ add rsi, 64; cmp [rsi], eax; jne 1b         | Computed 0x5000 4 load
    1: mov rax, [rax]; @ dec ecx; jne 1b             | NextRound 0x1000 8 load
    mov rax, fs:[16]; @                              | ObjectOnly - 8 load
    call rdx; mov rax, [rax]; @                      | Unrecoverable - 8 load
    lea rax, [rbx+8]; @                              | none
    imul eax, ecx; @                                 | none";

const AARCH64: &str = "
    ldr w0, [x1, x2, lsl 2]; @                       | Computed 0xe000 4 load
    stp x0, x1, [x3, 16]; @                          | Computed 0x4010 16 store
    ldr q0, [x1], 16; @                              | Computed 0x1ff0 16 load
    strb w0, [x1, 1]!; @                             | Computed 0x2000 1 store
    ldadd x0, x1, [x4]; @                            | Computed 0x5000 8 load store
    add x0, x1, 8; ldr x0, [x0, 8]; @                | Computed 0x2010 8 load
    1: ldr x0, [x0]; @ cbnz x0, 1b                   | NextRound 0x1000 8 load
    mul x0, x1, x2; @                                | none";

fn find(arch: Arch, code: &[u8], sampled: u64) -> String {
    let mut registers = Registers::new(arch, sampled, 0);
    (0..32).for_each(|number| registers.set(number, Some((u64::from(number) + 1) * 0x1000)));
    let read = &|address: u64, length| {
        let rest = address.checked_sub(CODE).and_then(|at| code.get(at as usize..));
        rest.unwrap_or_default().iter().take(length).copied().collect()
    };
    let (read_later, is_mapped) = (&|_, _| Vec::new(), &|address| address >= 0x1000);
    let state = State { registers: &registers, stack: &[], read_later, is_mapped };
    Suspect::at(arch, sampled, read).locate(&state).map_or("none".into(), |found| {
        let address = found.address.map_or("-".into(), |address| format!("{address:#x}"));
        let (load, store) =
            (" load".repeat(found.reads.into()), " store".repeat(found.writes.into()));
        format!("{:?} {address} {}{load}{store}", found.origin, found.size)
    })
}

fn assemble(scratch: &Scratch, compiler: &Path, source: &str) -> Vec<u8> {
    std::fs::write(scratch.path("case.s"), source).unwrap();
    stdout_of(scratch.command(compiler).args(["-c", "case.s"]));
    // The assembler puts the code straight after the ELF header.
    std::fs::read(scratch.path("case.o")).unwrap().split_off(64)
}

/// `marker` is an instruction that the cases do not use.
fn check(arch: Arch, compiler: &Path, directive: &str, marker: &str, table: &str) {
    let scratch = Scratch::default();
    for (source, expected) in table.lines().filter_map(|line| line.split_once(" | ")) {
        let nops = format!(".rept {}; nop; .endr", if arch == Arch::X86_64 { 256 } else { 64 });
        let source = source.replace('@', &format!("{marker};"));
        let code =
            &assemble(&scratch, compiler, &format!("{directive}\n{nops}\n{source}\n{nops}\n"));
        let sampled =
            decode_all(arch, code, CODE).find(|decoded| decoded.mnemonic == marker).unwrap();
        assert_eq!(find(arch, code, sampled.address), expected, "{}", source.trim());
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn x86_accesses_are_found() {
    check(Arch::X86_64, Path::new("cc"), ".intel_syntax noprefix", "cld", X86);
}

#[test]
fn aarch64_accesses_are_found() {
    check(Arch::Aarch64, &need!(checker("bin/aarch64-cc")), ".arch armv8.1-a", "yield", AARCH64);
}

#[test]
fn a_loop_over_arrays_is_told_from_a_chain() {
    let x86 = "
        movss xmm0, [rsi+rax*4]; addss xmm0, [rdi+rax*4]; movss [rdi+rax*4], xmm0; inc rax | true
        add eax, [rdi]; add rdi, 4                                | true
        movsxd rdx, ecx; mov eax, [rsi+rdx*4]; mov [rdi+rdx*4], eax; inc ecx | true
        movzx edx, byte ptr [rdi]; xor eax, edx; inc rdi          | true
        movzx edx, byte ptr [rdi]; xor eax, edx; imul eax, eax, 31; inc rdi | false
        mov edx, eax; shl eax, 5; add eax, edx; add eax, [rdi]; add rdi, 4 | false
        add eax, [rsi]; mov [rdi], eax; add rsi, 4; add rdi, 4    | false
        inc rax; cmp dword ptr [rdi+rax*4], 7                     | false
        add eax, [rdi+rcx*4]; add rcx, 64                         | false
        mov rax, [rax]; dec ecx                                   | false
        mov edx, [rdi]; add eax, [rsi+rdx*4]; add rdi, 4          | false
        add eax, [rdi]; add rdi, 4096                             | false
        inc qword ptr [rdi]; dec ecx                              | false
        vaddps ymm0, ymm0, [rdi]; add rdi, 32                     | false";
    let aarch64 = "
        ldr s0, [x1], 4; fadd s0, s0, s1; str s0, [x2], 4 | true
        ldr x0, [x0]; sub x1, x1, 1                       | false";
    let scratch = Scratch::default();
    for (arch, compiler, directive, table) in [
        (Arch::X86_64, "cc".into(), ".intel_syntax noprefix", x86),
        (Arch::Aarch64, need!(checker("bin/aarch64-cc")), "", aarch64),
    ] {
        for (source, expected) in table.lines().filter_map(|line| line.split_once(" | ")) {
            let code = assemble(&scratch, &compiler, &format!("{directive}\n{source}; ret\n"));
            let end = decode_all(arch, &code, 0)
                .find(|decoded| decoded.mnemonic == "ret")
                .unwrap()
                .address;
            assert_eq!(is_sweep(arch, &code[..end as usize], 0).to_string(), expected, "{source}");
        }
    }
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(300))]

    #[test]
    fn any_code_gives_an_address_exactly_when_its_origin_says_so(
        code in prop::collection::vec(any::<u8>(), ROOM),
        arm: bool,
    ) {
        let arch = if arm { Arch::Aarch64 } else { Arch::X86_64 };
        for instruction in decode_all(arch, &code, CODE).step_by(16) {
            let found = find(arch, &code, instruction.address);
            let has_address = found.contains("0x");
            prop_assert!(found.starts_with("ObjectOnly") || has_address == (found.starts_with("Computed") || found.starts_with("NextRound")), "{}", found);
        }
    }
}
