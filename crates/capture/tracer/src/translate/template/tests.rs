//! A copy is, byte for byte, what translating the same code at its site would have given.

use coreglass_linux::shared::memory_file;
use coreglass_symbols::elf::Binary;

use super::{Emitted, Meanings, Step, Templates, Tier};
use crate::arena::{Arena, CODE, JumpTable, Shape};
use crate::translate::sequences::USUAL_SIGNATURE;
use crate::translate::{Mode, Plan, Question, Setting, Source, emit, gate, plan};

/// Some code, as one process has it.
struct Process<'a> {
    code: &'a [u8],
    start: u64,
    arena: Arena,
    meanings: Meanings,
}

impl Source for Process<'_> {
    fn fetch(&mut self, address: u64, bytes: &mut [u8]) -> (usize, bool) {
        let rest = self.code.get(address.wrapping_sub(self.start) as usize..).unwrap_or_default();
        let length = rest.len().min(bytes.len());
        bytes[..length].copy_from_slice(&rest[..length]);
        (length, false)
    }

    fn peek(&self, _: u64, _: &mut [u8]) -> usize {
        0
    }

    fn signature(&self) -> u32 {
        USUAL_SIGNATURE
    }

    fn is_barrier(&self, _: u64) -> bool {
        false
    }

    fn begins_function(&self, _: u64) -> Option<bool> {
        None
    }

    fn answers(&self, _: Question, _: u64) -> bool {
        false
    }

    fn in_file(&self, _: u64, _: u64) -> &[u8] {
        &[]
    }

    fn is_mostly_taken(&self, _: &[Step], _: u64) -> Option<bool> {
        None
    }

    fn usual_target(&self, _: &[Step]) -> Option<u64> {
        None
    }
}

impl<'a> Process<'a> {
    fn new(code: &'a [u8], (start, arena): (u64, u64)) -> Self {
        let (shape, file) = (Shape::choices(false)[2], memory_file("").unwrap());
        file.set_len(shape.layout().size).unwrap();
        let arena = Arena::map(&file, arena, shape).unwrap();
        Self { code, start, arena, meanings: Meanings::default() }
    }

    /// With so many fragments `before` it.
    fn translate(&mut self, offset: u64, mode: Mode, before: usize) -> Option<(Emitted, Plan)> {
        let plan = plan(self, self.start + offset, (mode, Tier::Cold), 0, Plan::default()).ok()?;
        let setting = Setting {
            arena: &self.arena,
            gate: gate::build(&self.arena, true).0,
            table: if before < 10 { JumpTable::Small } else { JumpTable::Large },
            mode,
            base: CODE + 4096 + 296 * before + offset as usize % 8,
            script: None,
            first_counter: 3 * before,
            least_epoch: 0,
            heat: Some(self.arena.shape.heat().start + 12 * before),
            with_landing: offset.is_multiple_of(3),
            with_loop: false,
            tier: Tier::Cold,
        };
        Some((emit(&plan, &setting, &mut self.meanings, &mut Emitted::default())?, plan))
    }
}

#[test]
fn a_copy_is_what_a_translation_would_be() {
    // Starts at any byte give rare instructions too.
    let binary = Binary::open(&std::env::current_exe().unwrap()).unwrap();
    let code = binary.code(binary.entry()..binary.entry() + 6000);
    let system_calls = b"\xb8\x0f\0\0\0\x0f\x05\x0f\x05\xf3\xa4\xff\x25\x10\0\0\0\xeb\xfe";
    let code = [system_calls, code].concat();
    let (library, program, fixed) = (0x7f00_1234_0000, 0x5500_4321_0000, 0x40_0000);
    let (arena, other_arena) = (library + (1 << 24), library + (1 << 28));
    for (first, second, least_share) in [
        ((library, arena), (library + 0x7000, other_arena), 0.95),
        ((program, arena), (program - (1 << 36), other_arena), 0.95),
        ((fixed, arena), (fixed, other_arena), 0.95),
        // Few of these fit.
        ((library, arena), (program, other_arena), 0.0),
        ((fixed, arena), (program, arena), 0.0),
    ] {
        for mode in [Mode::Flow, Mode::TimedFlow, Mode::Counts] {
            let [mut first, mut second] = [first, second].map(|at| Process::new(&code, at));
            let (mut templates, mut made, mut copied) = (Templates::default(), 0.0, 0.0);
            for offset in (0..20).chain((20..code.len() as u64).step_by(7)) {
                let Some((original, plan)) = first.translate(offset, mode, 5) else { continue };
                let mut meanings = second.meanings.clone();
                let (fresh, fresh_plan) = second.translate(offset, mode, 77).unwrap();
                made += 1.0;
                let Some((number, _)) = templates.add(&original, &plan.steps) else { continue };
                let template = templates.get(number);
                let copy = template.copy(fresh.site, &mut meanings, &mut Emitted::default());
                let Some(copy) = copy else { continue };
                copied += 1.0;
                let all = |code: &Emitted| {
                    let Emitted { bytes, links, entry, landing, around_call, counters, .. } = code;
                    format!(
                        "{bytes:x?} {links:x?} {entry} {landing:x?} {around_call:?} {counters:?}"
                    )
                };
                assert_eq!(all(&copy), all(&fresh), "{mode:?} at {offset}");
                assert_eq!(copy.points, fresh.points, "{mode:?} at {offset}");
                assert!(template.steps(fresh.site.start).eq(fresh_plan.steps));
                assert_eq!(template.base_from(fresh.site.base - 7), fresh.site.base);
            }
            assert!(made > 500.0 && copied / made >= least_share, "{copied} of {made}");
        }
    }
}
