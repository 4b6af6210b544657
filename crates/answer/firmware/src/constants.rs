//! Follows constants from the instruction that makes them to the one that writes them to the mask.

use coreglass_isa::system::{Masking, Role};

/// What a run of instructions leaves in the registers.
#[derive(Clone, Default)]
pub struct Constants {
    /// A bit for each register that may have changed.
    changed: u32,
    known: Vec<(u8, u32)>,
    /// How many of the next instructions may not run.
    conditional: u8,
}

/// An instruction that has to do with the mask.
#[derive(Clone, Copy)]
pub struct MaskUse {
    /// Its place in its block.
    pub index: u32,
    /// 0 for the mask, or 1 for the threshold.
    pub layer: usize,
    masking: Masking,
    /// It writes a register that its block has not changed.
    is_inherited: bool,
}

impl Constants {
    /// The uses of the mask by instructions, each with its role and changed registers, and what they leave.
    pub fn follow(instructions: impl Iterator<Item = (Role, u32)>) -> (Box<[MaskUse]>, Self) {
        let (mut uses, mut constants) = (Vec::new(), Self::default());
        for (index, (role, changed)) in (0..).zip(instructions) {
            if let Role::Mask(masking) | Role::Threshold(masking) = role {
                let (resolved, layer) =
                    (constants.resolve(masking), matches!(role, Role::Threshold(_)).into());
                uses.push(MaskUse {
                    index,
                    layer,
                    masking: resolved.unwrap_or(masking),
                    is_inherited: resolved.is_none(),
                });
            }
            constants.changed |= changed;
            constants.known.retain(|(register, _)| changed >> register & 1 == 0);
            match role {
                Role::Constant { register, value } if constants.conditional == 0 => {
                    constants.known.push((register, value))
                }
                Role::IfThen(count) => constants.conditional = count,
                _ => constants.conditional = constants.conditional.saturating_sub(1),
            }
        }
        (uses.into(), constants)
    }

    /// A write of a constant says what the mask becomes. There is nothing if earlier code must tell.
    fn resolve(&self, masking: Masking) -> Option<Masking> {
        let (Masking::Write(wanted) | Masking::Clear(wanted, _)) = masking else {
            return Some(masking);
        };
        let known = self.known.iter().find(|(register, _)| *register == wanted);
        (self.changed >> wanted & 1 == 1).then_some(match (known, masking) {
            (Some(&(_, value)), Masking::Write(_)) => Masking::Set(value != 0),
            (Some(&(_, value)), Masking::Clear(_, bits)) if value & bits != 0 => Masking::Set(true),
            _ => masking,
        })
    }
}

impl MaskUse {
    /// What it does, given what the blocks before its own have left, the latest first.
    pub fn masking<'a>(self, mut before: impl Iterator<Item = &'a Constants>) -> Masking {
        let inherited =
            self.is_inherited.then(|| before.find_map(|left| left.resolve(self.masking)));
        inherited.flatten().unwrap_or(self.masking)
    }
}
