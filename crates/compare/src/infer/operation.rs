//! The keys of a rule, other than its names.

use tensorferry_remap::Setting;

use crate::movement::{Movement, Piece};
use crate::relation::Relation;
use crate::reorder::Reorder;
use tensorferry_store::DType;

/// Unlike a [`Setting`], it can be compared, so that the rules of two layers are seen to be one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Operation {
    Shape(Vec<usize>),
    Concat(usize),
    Split(usize),
    Sizes(Vec<usize>),
    /// For each part of a concat or a split.
    Parts(Vec<Vec<Operation>>),
    Stack,
    Unstack,
    Slice {
        axis: usize,
        start: usize,
        end: usize,
    },
    Transpose,
    Rearrange(String),
    Reshape(Vec<usize>),
    Within {
        axis: usize,
        sizes: Vec<usize>,
        order: Vec<usize>,
    },
    Steps(Vec<Operation>),
    /// The bits of an `f64`.
    Scale(u64),
    /// The bits of an `f64`.
    Offset(u64),
    Cast(DType),
    Copy,
    Drop,
    Optional,
    When(String),
}

/// The capture that a stack runs over.
pub(super) const STACKED: &str = "{e}";
/// The variable for the 3 of q, k and v. A plain 3 could not be told from three heads.
pub(super) const QKV: &str = "qkv";

impl Operation {
    /// What does a relation's movement and arithmetic.
    pub(super) fn of_relation(relation: &Relation) -> Vec<Self> {
        let mut operations = Vec::from_iter(Self::of_movement(&relation.movement));
        if relation.scale != 1.0 {
            operations.push(Self::Scale(relation.scale.to_bits()));
        }
        if relation.offset != 0.0 {
            operations.push(Self::Offset(relation.offset.to_bits()));
        }
        operations
    }

    pub(super) fn slice(piece: &Piece) -> Self {
        Self::Slice { axis: piece.axis, start: piece.range.start, end: piece.range.end }
    }

    fn of_movement(movement: &Movement) -> Option<Self> {
        let [left, right] = match movement {
            Movement::None => return None,
            Movement::Reshape(shape) => return Some(Self::Reshape(shape.clone())),
            Movement::Reorder(reorder) => return Some(Self::of_reorder(reorder)),
            Movement::Permute(_) if movement.is_transpose() => return Some(Self::Transpose),
            Movement::Permute(order) => {
                let axes = ["a", "b", "c", "d"];
                let permuted: Vec<&str> = order.iter().map(|&axis| axes[axis]).collect();
                [axes[..order.len()].join(" "), permuted.join(" ")]
            }
            Movement::Rope { heads, .. } => {
                [format!("({heads} 2 d) ..."), format!("({heads} d 2) ...")]
            }
            Movement::GatherQkv { heads, .. } => {
                [format!("({heads} {QKV} d) ..."), format!("({QKV} {heads} d) ...")]
            }
        };
        Some(Self::Rearrange(match movement {
            Movement::Rope { undo: true, .. } | Movement::GatherQkv { undo: true, .. } => {
                format!("{right} -> {left}")
            }
            _ => format!("{left} -> {right}"),
        }))
    }

    fn of_reorder(Reorder { axis, groups, parts }: &Reorder) -> Self {
        let mut in_a = parts.clone();
        in_a.sort_by_key(|part| part.start);
        let sizes = in_a.iter().map(|part| part.len()).collect();
        let place = |start: usize| in_a.partition_point(|other| other.start < start);
        let order = parts.iter().map(|part| place(part.start)).collect();
        if *groups == 1 {
            return Self::Steps(vec![Self::Within { axis: *axis, sizes, order }]);
        }
        let [joined, apart] = if *axis == 0 {
            [format!("({groups} d) ..."), format!("{groups} d ...")]
        } else {
            [format!("... ({groups} d)"), format!("... {groups} d")]
        };
        Self::Steps(vec![
            Self::Rearrange(format!("{joined} -> {apart}")),
            Self::Within { axis: axis + 1, sizes, order },
            Self::Rearrange(format!("{apart} -> {joined}")),
        ])
    }

    /// The key, and its value.
    pub(super) fn setting(&self) -> (&'static str, Setting) {
        let table = |operations: &[Self]| Setting::table(operations.iter().map(Self::setting));
        let stacked = || STACKED.trim_matches(['{', '}']).into();
        match self {
            Self::Shape(shape) => ("shape", format!("{shape:?}").into()),
            Self::Concat(axis) => ("concat", (*axis).into()),
            Self::Split(axis) => ("split", (*axis).into()),
            Self::Sizes(sizes) => ("sizes", sizes.clone().into()),
            Self::Parts(parts) => {
                ("parts", parts.iter().map(|part| table(part)).collect::<Vec<_>>().into())
            }
            Self::Stack => ("stack", stacked()),
            Self::Unstack => ("unstack", stacked()),
            &Self::Slice { axis, start, end } => {
                let bounds = [("axis", axis.into()), ("start", start.into()), ("end", end.into())];
                ("slice", Setting::table(bounds))
            }
            Self::Transpose => ("transpose", true.into()),
            Self::Rearrange(how) => ("rearrange", how.as_str().into()),
            Self::Reshape(shape) => ("reshape", format!("{shape:?}").into()),
            Self::Within { axis, sizes, order } => {
                let (sizes, order) = (sizes.clone().into(), order.clone().into());
                let keys = [("axis", (*axis).into()), ("sizes", sizes), ("order", order)];
                ("within", Setting::table(keys))
            }
            Self::Steps(steps) => ("steps", steps.chunks(1).map(table).collect::<Vec<_>>().into()),
            Self::Scale(bits) => ("scale", f64::from_bits(*bits).into()),
            Self::Offset(bits) => ("offset", f64::from_bits(*bits).into()),
            Self::Cast(dtype) => ("cast", dtype.name().into()),
            Self::Copy => ("copy", true.into()),
            Self::Drop => ("drop", true.into()),
            Self::Optional => ("optional", true.into()),
            Self::When(condition) => ("when", condition.as_str().into()),
        }
    }
}
