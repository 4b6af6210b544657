//! What an x86 mnemonic says about its instruction.

use std::sync::{LazyLock, OnceLock};

use iced_x86::{CpuidFeature, Mnemonic};

use crate::kinds::CategoryRules;
use crate::{Category, Width};

/// A leading `v` is dropped before these are tried, so one entry serves SSE and AVX.
const RULES: &CategoryRules = &[
    (Category::Nop, "nop reservednop endbr* fnop"),
    (Category::Fence, "mfence lfence sfence pause serialize tpause umwait umonitor"),
    (
        Category::System,
        "sys* int int1 into cpuid rd* wr* xsave* xrstor* fxsave* fxrstor* xgetbv xsetbv xbegin \
         xend xabort xtest hlt in out cli sti clac stac swapgs inv* enc* ldmxcsr stmxcsr fldcw \
         fnstcw fldenv fnstenv fnclex wait monitor* mwait* lsl mcall mmcall mfunc incssp*",
    ),
    (Category::Crypto, "aes* sha1* sha256* sha512* sm3* sm4* pclmul* crc32"),
    (Category::Cache, "prefetch* clflush* clwb cldemote clzero"),
    (Category::Stack, "push* pop popf* popa* enter leave"),
    (Category::Gather, "gather* pgather* scatter* pscatter*"),
    (Category::Divide, "div* idiv sqrt* fdiv* fidiv* fsqrt fprem*"),
    (
        Category::MultiplyAdd,
        "fmadd* fmsub* fnmadd* fnmsub* fcmadd* pmadd* pdp* dp* tdp* tcmm* 4f* p4dp*",
    ),
    (Category::Multiply, "mul* imul pmul* fmul* fimul fcmul* gf2p8mul*"),
    (
        Category::Convert,
        "cvt* cbw cwde cdqe cwd cdq cqo round* rndscale* pmovzx* pmovsx* fild fist* frndint",
    ),
    (Category::Select, "cmov* fcmov* set* blend* pblend*"),
    (
        Category::Compare,
        "cmp* test* comi* ucomi* pcmp* ptest* fcom* fucom* ficom* ftst fxam fpclass* kortest* \
         ktest* p2intersect* pconflict*",
    ),
    (
        Category::Shuffle,
        "shuf* pshuf* perm* unpck* punpck* pack* palign* align* insert* pinsr* extract* pextr* \
         broadcast* pbroadcast* compress* pcompress* expand* pexpand* movddup movshdup movsldup \
         movhlps movlhps pslldq psrldq kunpck* pmultishift*",
    ),
    (
        Category::Bits,
        "bt* bsf bsr bswap tzcnt lzcnt plzcnt* popcnt* pdep pext bextr bzhi bls* blc* pmovmskb \
         movmsk* gf2p8*",
    ),
    (Category::Shift, "sh* sal sar* rol ror* rcl rcr psll* psrl* psra* prol* pror* psh* kshift*"),
    (
        Category::Logic,
        "and* or* xor* not pand* por* pxor* pternlog* kand* kor* kxor* kxnor* knot* clc stc cmc \
         cld std",
    ),
    (
        Category::Move,
        "mov* pmov* kmov* maskmov* pmaskmov* lddqu xchg lahf sahf xlatb fld* fst* fnstsw fxch \
         zero* emms tile* ldtilecfg sttilecfg",
    ),
    (
        Category::Arithmetic,
        "add* adc* adox sub* sbb inc dec neg lea xadd padd* psub* hadd* hsub* phadd* phsub* min* \
         max* pmin* pmax* phmin* pabs* pavg* psad* mpsad* dbpsad* psign* rcp* rsqrt* scalef* \
         getexp* getmant* range* reduce* kadd* f*",
    ),
];

pub struct Facts {
    pub name: String,
    pub category: Category,
    /// It uses a single lane of a vector register, as `addsd` does.
    pub one_lane: bool,
    /// For instructions that work on vectors or tiles without naming one.
    pub least_width: Width,
    pub x87: bool,
}

/// Worked out on first use, as a program needs few of the two thousand.
pub fn facts(mnemonic: Mnemonic) -> &'static Facts {
    static TABLE: LazyLock<Vec<OnceLock<Facts>>> =
        LazyLock::new(|| Mnemonic::values().map(|_| OnceLock::new()).collect());
    TABLE[mnemonic as usize].get_or_init(|| {
        let name = format!("{mnemonic:?}").to_lowercase();
        let stem = name.strip_prefix('v').unwrap_or(&name);
        Facts {
            category: Category::by_rules(RULES, stem).unwrap_or(Category::Other),
            one_lane: is_one_lane(stem),
            least_width: match stem {
                "ldtilecfg" | "sttilecfg" | "tilerelease" => Width::Tile,
                "zeroupper" | "zeroall" => Width::Bits256,
                _ => Width::Scalar,
            },
            x87: name.starts_with('f'),
            name,
        }
    })
}

fn is_one_lane(stem: &str) -> bool {
    // In `pminsd` the s means signed, and `broadcastss` fills every lane.
    let packed = stem.starts_with('p') || stem.starts_with("broadcast");
    let scalar = ["ss", "sd", "sh"].iter().any(|&lane| {
        stem.ends_with(lane) || stem.split_once('2').is_some_and(|(from, _)| from.ends_with(lane))
    });
    matches!(stem, "movd" | "movq" | "movw") || (scalar && !packed)
}

/// The feature that best names an instruction which needs all of `features`.
pub fn extension(features: &[CpuidFeature]) -> &'static str {
    use CpuidFeature as F;
    static NAMES: LazyLock<Vec<String>> =
        LazyLock::new(|| F::values().map(|feature| format!("{feature:?}")).collect());
    // AVX512VL only allows the shorter forms of another extension's instruction.
    let feature = features.iter().find(|&&feature| feature != F::AVX512VL).or(features.first());
    match feature.map(|&feature| (feature, NAMES[feature as usize].as_str())) {
        Some((F::FPU | F::FPU287 | F::FPU387, _)) => "X87",
        Some((F::X64 | F::CMOV | F::MULTIBYTENOP | F::PAUSE | F::SYSCALL | F::CPUID, _)) => "BASE",
        Some((_, name)) if !name.starts_with("INTEL") => name,
        _ => "BASE",
    }
}
