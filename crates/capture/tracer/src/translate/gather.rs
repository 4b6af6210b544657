//! Gathers and scatters, whose addresses and mask are in vector registers.

use iced_x86::{EncodingKind, Instruction, OpKind, UsedMemory};

use super::assembler::Assembler;
use crate::registers::Register;

/// The words of a record that those take: eight for ZMM and one for a mask register, or else four
/// each for two YMM registers.
pub const WORDS: usize = 9;

/// How to find the elements of one in the words that were logged for it.
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    count: u8,
    index_size: u8,
    element_size: u8,
    has_mask_register: bool,
}

impl Lanes {
    pub fn of(instruction: &Instruction, used: &UsedMemory) -> Self {
        let data = match instruction.op0_kind() {
            OpKind::Register => instruction.op0_register(),
            _ => instruction.op1_register(),
        };
        let (index_size, element_size) = (used.vsib_size() as u8, used.memory_size().size() as u8);
        let count = (used.index().size() as u8 / index_size).min(data.size() as u8 / element_size);
        let has_mask_register = instruction.encoding() == EncodingKind::EVEX;
        Self { count, index_size, element_size, has_mask_register }
    }

    /// A bit for each element that is loaded or stored.
    pub fn mask(self, words: &[[u8; 8]; WORDS]) -> u16 {
        if self.has_mask_register {
            return u64::from_le_bytes(words[8]) as u16;
        }
        let elements = words[4..8].as_flattened().chunks(self.element_size.into());
        elements
            .rev()
            .fold(0, |mask, element| mask << 1 | u16::from(element[element.len() - 1] >> 7))
    }

    /// The index of each element that is in `mask`.
    pub fn indices(self, words: &[[u8; 8]; WORDS], mask: u16) -> impl Iterator<Item = i64> {
        let (narrow, _) = words.as_flattened().as_chunks();
        let lanes = (0..usize::from(self.count)).filter(move |lane| mask >> lane & 1 == 1);
        lanes.map(move |lane| match self.index_size {
            4 => i32::from_le_bytes(narrow[lane]).into(),
            _ => i64::from_le_bytes(words[lane]),
        })
    }
}

/// Stores the index and the mask of `instruction` at `pointer + offset`.
pub fn log(code: &mut Assembler, instruction: &Instruction, pointer: Register, offset: u32) {
    let base = pointer.0;
    // VEX and EVEX hold the high bits of register numbers inverted, above the opcode map.
    let high = |register: u8| !(register >> 3 << 7 | base >> 3 << 5) & 0xe0 | 1;
    let mut store = |head: &[u8], register: u8, word: u32| {
        let fields = 0x80 | (register & 7) << 3 | base & 7;
        code.put(&[head, &[fields], &(offset + 8 * word).to_le_bytes()]);
    };
    let index = instruction.memory_index().number() as u8;
    if instruction.encoding() == EncodingKind::EVEX {
        store(&[0x62, high(index & 15) | !index & 16, 0xfe, 0x48, 0x7f], index, 0); // vmovdqu64
        store(&[0xc4, high(0), 0x78, 0x91], instruction.op_mask().number() as u8, 8); // kmovw
    } else {
        for (register, word) in [(index, 0), (instruction.op2_register().number() as u8, 4)] {
            store(&[0xc4, high(register), 0x7e, 0x7f], register, word); // vmovdqu
        }
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::Register::{K3, R9, RBP, YMM2, YMM12, ZMM25};
    use iced_x86::{Decoder, DecoderOptions, Mnemonic};

    use super::*;
    use crate::translate::Point;

    /// Not every machine can run these, so the decoder says what they are.
    #[test]
    fn the_index_and_the_mask_are_stored() {
        let stores = |gather: &[u8], pointer| {
            let mut code = Assembler::new(0, Point::default(), &mut Default::default());
            let gather = Decoder::new(64, gather, DecoderOptions::NONE).decode();
            log(&mut code, &gather, Register(pointer), 16);
            let all = Decoder::new(64, &code.bytes, DecoderOptions::NONE).into_iter();
            Vec::from_iter(all.map(|lane| {
                (
                    lane.mnemonic(),
                    lane.memory_base(),
                    lane.memory_displacement64(),
                    lane.op1_register(),
                )
            }))
        };
        // vpgatherdd ymm1, [rax+ymm12*4], ymm2
        assert_eq!(
            stores(&[0xc4, 0xa2, 0x6d, 0x90, 0x0c, 0xa0], 5),
            [(Mnemonic::Vmovdqu, RBP, 16, YMM12), (Mnemonic::Vmovdqu, RBP, 48, YMM2)]
        );
        // vpscatterdd [rax+zmm25*4]{k3}, zmm1
        assert_eq!(
            stores(&[0x62, 0xb2, 0x7d, 0x43, 0xa0, 0x0c, 0x88], 9),
            [(Mnemonic::Vmovdqu64, R9, 16, ZMM25), (Mnemonic::Kmovw, R9, 80, K3)]
        );
    }
}
