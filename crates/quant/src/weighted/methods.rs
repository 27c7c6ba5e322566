//! The method for each type. How far each search looks was tuned on trained weights.

use tensorferry_store::DType;

use super::affine::Affine;
use super::lattice::{Extra, Lattice};
use super::scaled::{Levels, Scaled, Scales};
use super::{Method, Search, pack};

pub(super) fn find(dtype: DType) -> Option<&'static Method> {
    let method = match dtype.name() {
        "q4_0" => &Q4_0,
        "q5_0" => &Q5_0,
        "q4_1" => &Q4_1,
        "q5_1" => &Q5_1,
        "q2_k" => &Q2_K,
        "q3_k" => &Q3_K,
        "q4_k" => &Q4_K,
        "q5_k" => &Q5_K,
        "q6_k" => &Q6_K,
        "iq4_nl" => &IQ4_NL,
        "iq4_xs" => &IQ4_XS,
        "iq3_s" => &IQ3_S,
        "iq3_xxs" => &IQ3_XXS,
        "iq2_s" => &IQ2_S,
        "iq2_xs" => &IQ2_XS,
        "iq2_xxs" => &IQ2_XXS,
        "iq1_m" => &IQ1_M,
        "iq1_s" => &IQ1_S,
        _ => return None,
    };
    Some(method)
}

/// The importance of every column where nothing is known of it.
const ALIKE: &[f32] = &[1.0; 32];

pub(crate) fn iq4_nl(values: &[f32], bytes: &mut [u8]) -> bool {
    IQ4_NL.encode(values, ALIKE, bytes)
}

pub(crate) fn iq4_xs(values: &[f32], bytes: &mut [u8]) -> bool {
    IQ4_XS.encode(values, ALIKE, bytes)
}

pub(crate) fn iq3_s(values: &[f32], bytes: &mut [u8]) -> bool {
    IQ3_S.encode(values, ALIKE, bytes)
}

static Q4_0: Method = Method {
    sub_block: 32,
    per_block: 1,
    bytes: 18,
    search: Search::Scaled(Scaled {
        levels: Levels::Even(8),
        scales: Scales::Own,
        trials: -10..=6,
        stride: 0.04,
        headroom: 1.0,
        mirrored: false,
    }),
    pack: pack::q4_0,
};

static Q5_0: Method = Method {
    sub_block: 32,
    per_block: 1,
    bytes: 22,
    search: Search::Scaled(Scaled {
        levels: Levels::Even(16),
        scales: Scales::Own,
        trials: -7..=9,
        stride: 0.03,
        headroom: 1.0,
        mirrored: false,
    }),
    pack: pack::q5_0,
};

static Q4_1: Method = Method {
    sub_block: 32,
    per_block: 1,
    bytes: 20,
    search: Search::Affine(Affine { top: 15, most_steps: None, inset: 0.05, stride: 0.3 }),
    pack: pack::q4_1,
};

static Q5_1: Method = Method {
    sub_block: 32,
    per_block: 1,
    bytes: 24,
    search: Search::Affine(Affine { top: 31, most_steps: None, inset: 0.0, stride: 0.35 }),
    pack: pack::q5_1,
};

static Q2_K: Method = Method {
    sub_block: 16,
    per_block: 16,
    bytes: 84,
    search: Search::Affine(Affine { top: 3, most_steps: Some(15), inset: 0.2, stride: 0.18 }),
    pack: pack::q2_k,
};

static Q3_K: Method = Method {
    sub_block: 16,
    per_block: 16,
    bytes: 110,
    search: Search::Scaled(Scaled {
        levels: Levels::Even(4),
        scales: Scales::Signed(32),
        trials: -12..=5,
        stride: 0.04,
        headroom: 1.25,
        mirrored: false,
    }),
    pack: pack::q3_k,
};

static Q4_K: Method = Method {
    sub_block: 32,
    per_block: 8,
    bytes: 144,
    search: Search::Affine(Affine { top: 15, most_steps: Some(63), inset: 0.05, stride: 0.18 }),
    pack: pack::q4_k,
};

static Q5_K: Method = Method {
    sub_block: 32,
    per_block: 8,
    bytes: 176,
    search: Search::Affine(Affine { top: 31, most_steps: Some(63), inset: 0.0, stride: 0.22 }),
    pack: pack::q5_k,
};

static Q6_K: Method = Method {
    sub_block: 16,
    per_block: 16,
    bytes: 210,
    search: Search::Scaled(Scaled {
        levels: Levels::Even(32),
        scales: Scales::Signed(128),
        trials: -7..=12,
        stride: 0.02,
        headroom: 1.2,
        mirrored: false,
    }),
    pack: pack::q6_k,
};

static IQ4_NL: Method = Method {
    sub_block: 32,
    per_block: 1,
    bytes: 18,
    search: Search::Scaled(Scaled {
        levels: Levels::NonLinear,
        scales: Scales::Own,
        trials: -5..=4,
        stride: 0.05,
        headroom: 1.0,
        mirrored: true,
    }),
    pack: pack::iq4_nl,
};

static IQ4_XS: Method = Method {
    sub_block: 32,
    per_block: 8,
    bytes: 136,
    search: Search::Scaled(Scaled {
        levels: Levels::NonLinear,
        scales: Scales::Signed(32),
        trials: -5..=5,
        stride: 0.03,
        headroom: 1.2,
        mirrored: true,
    }),
    pack: pack::iq4_xs,
};

static IQ3_S: Method = Method {
    sub_block: 32,
    per_block: 8,
    bytes: 110,
    search: Search::Scaled(Scaled {
        levels: Levels::Lattice(Lattice { grid: &pack::IQ3_S, extra: Extra::Signs }),
        scales: Scales::Odd { most: 15, divisor: 1.0 },
        trials: -1..=2,
        stride: 0.06,
        headroom: 1.15,
        mirrored: false,
    }),
    pack: pack::iq3_s,
};

static IQ3_XXS: Method = Method {
    sub_block: 32,
    per_block: 8,
    bytes: 98,
    search: Search::Scaled(Scaled {
        levels: Levels::Lattice(Lattice { grid: &pack::IQ3_XXS, extra: Extra::EvenSigns }),
        scales: Scales::Odd { most: 15, divisor: 4.0 },
        trials: -2..=2,
        stride: 0.06,
        headroom: 1.15,
        mirrored: false,
    }),
    pack: pack::iq3_xxs,
};

static IQ2_S: Method = Method {
    sub_block: 16,
    per_block: 16,
    bytes: 82,
    search: Search::Scaled(Scaled {
        levels: Levels::Lattice(Lattice { grid: &pack::IQ2_S, extra: Extra::Signs }),
        scales: Scales::Odd { most: 15, divisor: 8.0 },
        trials: -2..=1,
        stride: 0.06,
        headroom: 1.15,
        mirrored: false,
    }),
    pack: pack::iq2_s,
};

static IQ2_XS: Method = Method {
    sub_block: 16,
    per_block: 16,
    bytes: 74,
    search: Search::Scaled(Scaled {
        levels: Levels::Lattice(Lattice { grid: &pack::IQ2_XS, extra: Extra::EvenSigns }),
        scales: Scales::Odd { most: 15, divisor: 8.0 },
        trials: -2..=2,
        stride: 0.06,
        headroom: 1.15,
        mirrored: false,
    }),
    pack: pack::iq2_xs,
};

static IQ2_XXS: Method = Method {
    sub_block: 32,
    per_block: 8,
    bytes: 66,
    search: Search::Scaled(Scaled {
        levels: Levels::Lattice(Lattice { grid: &pack::IQ2_XXS, extra: Extra::EvenSigns }),
        scales: Scales::Odd { most: 15, divisor: 8.0 },
        trials: -2..=2,
        stride: 0.06,
        headroom: 1.15,
        mirrored: false,
    }),
    pack: pack::iq2_xxs,
};

static IQ1_M: Method = Method {
    sub_block: 16,
    per_block: 16,
    bytes: 56,
    search: Search::Scaled(Scaled {
        levels: Levels::Lattice(Lattice { grid: &pack::IQ1, extra: Extra::Nudge(8) }),
        scales: Scales::Odd { most: 7, divisor: 8.0 },
        trials: -1..=1,
        stride: 0.06,
        headroom: 1.15,
        mirrored: false,
    }),
    pack: pack::iq1_m,
};

static IQ1_S: Method = Method {
    sub_block: 32,
    per_block: 8,
    bytes: 50,
    search: Search::Scaled(Scaled {
        levels: Levels::Lattice(Lattice { grid: &pack::IQ1, extra: Extra::Nudge(32) }),
        scales: Scales::Odd { most: 7, divisor: 8.0 },
        trials: -1..=1,
        stride: 0.06,
        headroom: 1.15,
        mirrored: false,
    }),
    pack: pack::iq1_s,
};
