//! What an AArch64 mnemonic says about its instruction.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use disarm64::Insn;
use disarm64_defn::{InsnClass, InsnFeatureSet, InsnOperandKind};

use crate::Category;
use crate::field;
use crate::kinds::CategoryRules;

const RULES: &CategoryRules = &[
    (Category::Nop, "nop hint bti pac* aut* xpac*"),
    (Category::Fence, "dmb dsb isb sb yield wfe* clrex"),
    (Category::System, "svc hvc smc mrs msr sys* wfi* smstart smstop"),
    (Category::Crypto, "aes* sha1* sha256* sha512* sm3* sm4* crc32* pmull* rax1"),
    (Category::Cache, "prf* rprfm dc ic"),
    (Category::String, "cpyf* cpyp* cpym* cpye* setp* setm* sete* setg*"),
    (Category::Atomic, "ldar* ldapr* ldapur* stlr* stlur* ldlar* stllr*"),
    (Category::Move, "ld* st* mov* fmov umov smov cpy fcpy zero"),
    (Category::Divide, "sdiv* udiv* fdiv* fsqrt"),
    (
        Category::MultiplyAdd,
        "madd msub mad msb mla* mls* fmad* fmsub fmsb fnmad* fnms* fml* fnml* fcmla smadd* smsub* \
         umadd* umsub* sml* uml* sqdml* sqrdml* sdot udot usdot sudot fdot bfdot bfml* smmla ummla \
         usmmla bfmmla fmmla fmop* smop* umop* bfmop* sumop* usmop*",
    ),
    (Category::Multiply, "mul smul* umul* fmul* fnmul pmul sqdmul* sqrdmul*"),
    (Category::Convert, "fcvt* scvtf ucvtf bfcvt* fjcvt* frint* sxt* uxt* xtn* sqxt* uqxt*"),
    (Category::Select, "csel csinc csinv csneg fcsel sel bsl* bit bif"),
    (Category::Compare, "cm* fcm* ccm* fccm* fac* tst ptest while* match nmatch"),
    (
        Category::Shuffle,
        "zip* uzp* trn* tbl* tbx* ext dup* ins* splice compact sunpk* uunpk* punpk* last* clast*",
    ),
    (Category::Bits, "bfm sbfm ubfm extr clz cls ctz cnt rbit rev* bdep bext bgrp"),
    (
        Category::Shift,
        "lsl* lsr* asr* ror* shl* shrn* rshrn* sshl* ushl* sshr ushr srsh* ursh* sqsh* uqsh* sqrsh* \
         uqrsh* sli sri ssra usra xar",
    ),
    (Category::Logic, "and* orr* orn* orv eor* eon bic* bcax not nand* nor* ptrue* pfalse brk*"),
    (
        Category::Arithmetic,
        "add* sub* adc* sbc* adr* neg abs inc* dec* cnt* index rdvl fadd* fsub* fab* fneg fm* \
         frec* frsq* fcadd sa* ua* ss* us* sq* uq* sh* uh* sr* ur* sm* um* radd* rsub*",
    ),
];

/// The name that disassemblers print, for the encodings whose real name few would recognise.
pub fn usual_name(definition: &Insn, word: u32) -> &'static str {
    const ZERO_REGISTER: u32 = 31;
    let discards_result = field(word, 0, 5) == ZERO_REGISTER;
    let (rotation, top_bit) = (field(word, 16, 6), field(word, 10, 6));
    let last_bit = if word >> 31 == 1 { 63 } else { 31 };
    let no_addend = field(word, 10, 5) == ZERO_REGISTER;
    match (definition.mnemonic, definition.class) {
        ("subs", _) if discards_result => "cmp",
        ("adds", _) if discards_result => "cmn",
        ("ands", InsnClass::LOG_IMM | InsnClass::LOG_SHIFT) if discards_result => "tst",
        ("orr", InsnClass::LOG_IMM | InsnClass::LOG_SHIFT) if field(word, 5, 5) == 31 => "mov",
        ("movz" | "movn", _) => "mov",
        ("madd", _) if no_addend => "mul",
        ("smaddl", _) if no_addend => "smull",
        ("umaddl", _) if no_addend => "umull",
        ("ubfm", _) if top_bit == last_bit => "lsr",
        ("ubfm", _) if top_bit + 1 == rotation => "lsl",
        ("sbfm", _) if top_bit == last_bit => "asr",
        ("lslv", _) => "lsl",
        ("lsrv", _) => "lsr",
        ("asrv", _) => "asr",
        ("rorv", _) => "ror",
        ("hint", _) => match field(word, 5, 7) {
            0 => "nop",
            1 => "yield",
            2 => "wfe",
            3 => "wfi",
            _ => "hint",
        },
        (_, InsnClass::CONDBRANCH) => "b.cond",
        (name, _) => name,
    }
}

pub fn category(definition: &Insn, mnemonic: &str) -> Category {
    use InsnOperandKind as K;
    let vector_of_addresses = definition.operands.iter().any(|operand| {
        let kind: &str = K::into(operand.kind);
        kind.starts_with("SVE_ADDR_RZ") || kind.starts_with("SVE_ADDR_Z")
    });
    match definition.class {
        InsnClass::LSE_ATOMIC | InsnClass::LSE128_ATOMIC | InsnClass::LDSTEXCL => Category::Atomic,
        _ if vector_of_addresses && mnemonic != "adr" => Category::Gather,
        _ => Category::by_rules(RULES, mnemonic).unwrap_or(Category::Other),
    }
}

/// The feature's name. Each is made once and kept for good; there are under 200.
pub fn extension(feature: InsnFeatureSet) -> &'static str {
    static NAMES: LazyLock<Mutex<HashMap<InsnFeatureSet, &str>>> = LazyLock::new(Mutex::default);
    match feature {
        InsnFeatureSet::V8 => "BASE",
        InsnFeatureSet::SIMD => "NEON",
        _ => (NAMES.lock().unwrap_or_else(PoisonError::into_inner).entry(feature))
            .or_insert_with(|| feature.to_string().leak()),
    }
}
