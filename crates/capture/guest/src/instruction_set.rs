//! Which instruction set a block is in, which QEMU does not say.

use coreglass_model::event::Arch;

/// The least size of a page in any guest.
const PAGE: u64 = 1024;
/// The most that QEMU reads of an instruction at once.
const WIDEST_READ: u64 = 8;

/// A block as the emulator gives it.
#[derive(Clone, Copy)]
pub struct Translated<'a> {
    pub start: u64,
    pub code: &'a [u8],
    /// Of its instructions.
    pub count: Option<usize>,
}

/// Whether two instruction sets can be in one machine.
pub fn are_kin(one: Arch, other: Arch) -> bool {
    let family = |arch| match arch {
        Arch::Thumb | Arch::Aarch64 => Arch::Arm,
        Arch::X86 => Arch::X86_64,
        other => other,
    };
    family(one) == family(other)
}

impl Translated<'_> {
    /// The likeliest first.
    fn candidates(self, by_file: Option<Arch>, usual: Arch) -> impl Iterator<Item = Arch> + Clone {
        // Nearly every four-byte Arm instruction has the condition "always".
        let words = self.code.as_chunks::<4>().0;
        let is_wide = (self.start | self.code.len() as u64).is_multiple_of(4)
            && words.iter().filter(|word| word[3] >> 4 == 14).count() * 2 >= words.len();
        by_file.into_iter().chain(match usual {
            Arch::X86 | Arch::X86_64 => [Arch::X86_64, Arch::X86],
            Arch::Arm | Arch::Thumb if is_wide => [Arch::Arm, Arch::Thumb],
            Arch::Arm | Arch::Thumb => [Arch::Thumb, Arch::Arm],
            Arch::Aarch64 => [Arch::Aarch64, Arch::Thumb],
            only => [only; 2],
        })
    }

    /// Where each instruction ends, up to the first that is not whole.
    fn ends(self, arch: Arch) -> impl Iterator<Item = usize> {
        let next = move |&at: &usize| {
            let address = self.start.wrapping_add(at as u64);
            Some(at + usize::from(coreglass_isa::decode(arch, &self.code[at..], address)?.length))
        };
        std::iter::successors(Some(0), next).skip(1)
    }

    fn fits(self, arch: Arch) -> bool {
        let (count, end) = self.ends(arch).fold((0, 0), |(count, _), end| (count + 1, end));
        end == self.code.len() && self.count.is_none_or(|own_count| own_count == count)
    }

    /// The file's if the block decodes to the emulator's count in that, else another.
    pub fn instruction_set(self, by_file: Option<Arch>, usual: Arch) -> Arch {
        let mut candidates = self.candidates(by_file, usual);
        candidates.clone().find(|&arch| self.fits(arch)).or(candidates.next()).unwrap_or(usual)
    }

    /// At the end of a page QEMU 7 leaves in the start of an instruction that it did not take.
    pub fn without_lookahead(self, by_file: Option<Arch>, usual: Arch) -> Self {
        let to_next_page = self.start.wrapping_add(self.code.len() as u64).wrapping_neg() % PAGE;
        let Some(count) = self.count.filter(|_| to_next_page < WIDEST_READ) else { return self };
        let arch = by_file.unwrap_or_else(|| self.instruction_set(None, usual));
        match self.ends(arch).take(count).enumerate().last() {
            Some((index, end)) if index + 2 >= count => {
                Self { code: &self.code[..end], count: Some(index + 1), ..self }
            }
            _ => self,
        }
    }
}
