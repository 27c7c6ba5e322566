//! From links between tensors to a rule for each.

use std::collections::HashSet;

use indexmap::IndexMap;
use tensorferry_remap::escape;

use super::matcher::{Link, Named};
use super::relation::{Extent, Movement, Piece, Relation};
use crate::DType;

/// A rule's value that can be compared, so that the rules of two layers are seen to be one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Flag(&'static str),
    Number(&'static str, usize),
    Real(&'static str, u64),
    Text(&'static str, String),
    Sizes(Vec<usize>),
    Slice(usize, usize, usize),
}

/// A rule. Its names are patterns, and an empty one stands for zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Draft {
    pub(super) from: Vec<String>,
    pub(super) to: Vec<String>,
    pub(super) keys: Vec<Key>,
}

/// The rules for each tensor on its own, and the tensors of A that they drop.
/// `cast` gives the dtype to insist on for a tensor of B.
pub(super) fn drafts(
    a: &[Named<'_>],
    b: &[Named<'_>],
    links: &[Link],
    cast: impl Fn(&Link) -> Option<DType>,
) -> (Vec<Draft>, Vec<String>) {
    // Links that share a tensor, of which each has a piece, may become one rule.
    let mut sets: IndexMap<(u8, usize), Vec<&Link>> = IndexMap::new();
    for link in links {
        let key = match link.fit.relation.extent {
            Extent::Whole => (0, link.b),
            Extent::Split(_) => (1, link.a),
            Extent::Fused(_) => (2, link.b),
        };
        sets.entry(key).or_default().push(link);
    }
    let (mut drafts, mut claimed) = (Vec::new(), HashSet::new());
    for mut set in sets.into_values() {
        set.sort_by_key(|link| piece(link).map(|piece| piece.range.start));
        let together = seamed(a, b, &set).map(|draft| vec![(draft, &set[..])]);
        let apart = || set.chunks(1).filter_map(|one| Some((single(a, b, one[0])?, one))).collect();
        for (mut draft, links) in together.unwrap_or_else(apart) {
            draft
                .keys
                .extend(cast(links[0]).map(|dtype| Key::Text("cast", dtype.name().to_owned())));
            if links.iter().any(|link| claimed.contains(&link.a)) {
                draft.keys.push(Key::Flag("copy"));
            } else {
                claimed.extend(links.iter().map(|link| link.a));
            }
            drafts.push(draft);
        }
    }
    let unclaimed = a.iter().enumerate().filter(|(index, _)| !claimed.contains(index));
    let dropped: Vec<String> = unclaimed.map(|(_, (name, _))| (*name).to_owned()).collect();
    let keys = vec![Key::Flag("drop"), Key::Flag("optional")];
    drafts.extend(dropped.iter().map(|name| Draft {
        from: vec![escape(name)],
        to: Vec::new(),
        keys: keys.clone(),
    }));
    (drafts, dropped)
}

fn piece(link: &Link) -> Option<&Piece> {
    match &link.fit.relation.extent {
        Extent::Whole => None,
        Extent::Split(piece) | Extent::Fused(piece) => Some(piece),
    }
}

/// A rule for one link; a tensor that is only partly known has none.
fn single(a: &[Named<'_>], b: &[Named<'_>], link: &Link) -> Option<Draft> {
    let (relation, (from, source), (to, target)) = (&link.fit.relation, &a[link.a], &b[link.b]);
    let mut keys = Vec::new();
    let mut movement = relation.movement.clone();
    match &relation.extent {
        Extent::Whole => {}
        Extent::Fused(_) => return None,
        Extent::Split(Piece { unstacked: true, .. }) if movement != Movement::None => return None,
        Extent::Split(piece) => {
            // Fixed bounds would silently cut a larger tensor short.
            keys.push(Key::Text("shape", format!("{:?}", source.shape())));
            keys.push(Key::Slice(piece.axis, piece.range.start, piece.range.end));
            if piece.unstacked {
                movement = Movement::Reshape(target.shape().to_vec());
            }
        }
    }
    keys.extend(steps(&Relation { movement, ..relation.clone() }));
    Some(Draft { from: vec![escape(from)], to: vec![escape(to)], keys })
}

/// One rule that splits or fuses, if the pieces lie side by side and are all treated alike.
fn seamed(a: &[Named<'_>], b: &[Named<'_>], set: &[&Link]) -> Option<Draft> {
    let (first, relation) = (piece(set[0])?, &set[0].fit.relation);
    let splits = matches!(relation.extent, Extent::Split(_));
    let (whole_name, whole) = if splits { &a[set[0].a] } else { &b[set[0].b] };
    let transposes = relation.movement == Movement::Permute(vec![1, 0]) && !first.unstacked;
    let alike = |link: &&Link| {
        link.fit.relation.movement == relation.movement
            && piece(link)
                .is_some_and(|piece| (piece.axis, piece.unstacked) == (first.axis, first.unstacked))
    };
    if !set.iter().all(alike) || relation.movement != Movement::None && !transposes {
        return None;
    }

    let (mut names, mut sizes, mut end) = (Vec::new(), Vec::new(), 0);
    let parts = set.iter().filter_map(|link| {
        Some((escape(if splits { b[link.b].0 } else { a[link.a].0 }), piece(link)?.range.clone()))
    });
    let extent = whole.shape()[first.axis];
    for (name, range) in parts.chain([(String::new(), extent..extent)]) {
        let gap = range.start.checked_sub(end)?;
        if gap > 0 {
            let between = crate::numbers::Summary::of(
                &whole.cast(DType::F64).ok()?.slice(first.axis, end..range.start).ok()?,
            )
            .ok()?;
            (between.min == 0.0 && between.max == 0.0 && !first.unstacked).then_some(())?;
            names.push(String::new());
            sizes.push(gap);
        }
        if !range.is_empty() {
            names.push(name);
            sizes.push(range.len());
        }
        end = range.end;
    }

    let mut keys = Vec::from_iter(transposes.then_some(Key::Flag("transpose")));
    if first.unstacked {
        names = vec![stack_pattern(&names)?];
        keys.push(Key::Text(if splits { "unstack" } else { "stack" }, "e".to_owned()));
    } else {
        // A rule joins before it transposes, and splits after.
        keys.push(Key::Number(
            if splits { "split" } else { "concat" },
            if transposes { 1 - first.axis } else { first.axis },
        ));
        keys.extend(sizes.iter().any(|size| *size != sizes[0]).then_some(Key::Sizes(sizes)));
    }
    let whole = vec![escape(whole_name)];
    Some(if splits {
        Draft { from: whole, to: names, keys }
    } else {
        Draft { from: names, to: whole, keys }
    })
}

/// The pattern whose `{e}` is each name's index.
fn stack_pattern(names: &[String]) -> Option<String> {
    let parts: Vec<&str> = names[0].split('.').collect();
    let patterns = (0..parts.len())
        .rev()
        .map(|at| [&parts[..at], &["{e}"], &parts[at + 1..]].concat().join("."));
    patterns.into_iter().find(|pattern| {
        names
            .iter()
            .enumerate()
            .all(|(index, name)| pattern.replace("{e}", &index.to_string()) == *name)
    })
}

fn steps(relation: &Relation) -> Vec<Key> {
    let rearrange = |how: String| Some(Key::Text("rearrange", how));
    let movement = match &relation.movement {
        Movement::None => None,
        Movement::Permute(order) if order.len() == 2 => Some(Key::Flag("transpose")),
        Movement::Permute(order) => {
            let axes = |order: &mut dyn Iterator<Item = usize>| {
                order.map(|axis| ["a", "b", "c", "d"][axis]).collect::<Vec<_>>().join(" ")
            };
            rearrange(format!(
                "{} -> {}",
                axes(&mut (0..order.len())),
                axes(&mut order.iter().copied())
            ))
        }
        Movement::Rope { heads, undo: false } => {
            rearrange(format!("({heads} 2 d) ... -> ({heads} d 2) ..."))
        }
        Movement::Rope { heads, undo: true } => {
            rearrange(format!("({heads} d 2) ... -> ({heads} 2 d) ..."))
        }
        Movement::Thirds { heads, undo: false } => {
            rearrange(format!("({heads} qkv d) ... -> (qkv {heads} d) ..."))
        }
        Movement::Thirds { heads, undo: true } => {
            rearrange(format!("(qkv {heads} d) ... -> ({heads} qkv d) ..."))
        }
        Movement::Reshape(target) => Some(Key::Text("reshape", format!("{target:?}"))),
    };
    let real = |key, value: f64, neutral: f64| {
        (value != neutral).then_some(Key::Real(key, value.to_bits()))
    };
    [movement, real("scale", relation.scale, 1.0), real("offset", relation.offset, 0.0)]
        .into_iter()
        .flatten()
        .collect()
}
