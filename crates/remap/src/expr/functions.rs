//! The functions that depend on nothing but their arguments.

use std::collections::HashSet;

use tensorferry_store::{Error, Result};

use super::eval::{binary, finite};
use super::{Context, Val};

/// Calls a function of the language, or else one of the context's.
pub(super) fn call(name: &str, args: &[Val], context: &dyn Context) -> Result<Val> {
    Ok(match (name, args) {
        ("required", [value]) if value.is_null() => return Err(value.is_not("a value")),
        ("required", [value]) => value.clone(),
        ("is_list", [value]) => Val::Bool(matches!(value, Val::List(_) | Val::Long(_))),

        ("int", [Val::Text(text)]) => match text.parse() {
            Ok(number) => Val::Int(number),
            Err(_) => return Err(args[0].is_not("a number")),
        },
        ("int", [Val::Bool(flag)]) => Val::Int((*flag).into()),
        ("int", [x]) => Val::Int(Val::Float(x.as_f64()?.trunc()).as_int()?),
        ("round", [x]) => Val::Int(Val::Float(x.as_f64()?.round_ties_even()).as_int()?),
        ("float", [Val::Text(text)]) => match text.trim().parse() {
            Ok(number) => finite(number)?,
            Err(_) => return Err(args[0].is_not("a number")),
        },
        ("float", [x]) => Val::Float(x.as_f64()?),
        ("abs", [x]) if x.as_f64()? < 0.0 => binary("-", &Val::Int(0), x)?,
        ("abs", [x]) => x.clone(),
        ("log", [x]) => finite(x.as_f64()?.ln())?,
        ("exp", [x]) => finite(x.as_f64()?.exp())?,
        ("min" | "max", [list]) => extreme(name, list.as_list()?)?,
        ("min" | "max", [_, _]) => extreme(name, args)?,

        ("str", [value]) => Val::text(&value.to_string()),
        ("lower", [text]) => Val::text(&text.as_text()?.to_lowercase()),
        ("replace", [text, old, new]) => {
            let (text, old, new) = (text.as_text()?, old.as_text()?, new.as_text()?);
            context.charge(text.matches(old).count().saturating_mul(new.len()) as u64)?;
            Val::text(&text.replace(old, new))
        }
        ("split", [text, separator]) => split(text.as_text()?, separator.as_text()?),
        ("join", [list, separator]) => {
            let items: Vec<String> = list.as_list()?.iter().map(Val::to_string).collect();
            context.charge(separator.weight().saturating_mul(items.len() as u64))?;
            Val::text(&items.join(separator.as_text()?))
        }

        ("len", [value]) => Val::Int(value.len()? as i64),
        ("range", [end]) => range(0, end.as_int()?, context)?,
        ("range", [start, end]) => range(start.as_int()?, end.as_int()?, context)?,
        ("any", [list]) => Val::Bool(list.as_list()?.iter().any(Val::is_true)),
        ("all", [list]) => Val::Bool(list.as_list()?.iter().all(Val::is_true)),
        ("sum", [list]) => {
            list.as_list()?.iter().try_fold(Val::Int(0), |sum, item| binary("+", &sum, item))?
        }
        ("cycle", [list, len]) => {
            let len: usize = len.as_int()?;
            context.charge(list.weight().saturating_mul(len as u64))?;
            Val::List(list.as_list()?.iter().cycle().take(len).cloned().collect())
        }
        ("find", [list, _]) if list.is_null() => list.clone(),
        ("find", [list, item]) => match list.as_list()?.iter().position(|x| x.equals(item)) {
            Some(index) => Val::Int(index as i64),
            None => Val::Null,
        },
        ("numbered", [items]) => numbered(items)?,
        ("without", [Val::Map(entries), keys]) => {
            let keys = keys.as_list()?.iter().map(Val::as_text).collect::<Result<HashSet<_>>>()?;
            let kept = entries.iter().filter(|(key, _)| !keys.contains(key.as_str()));
            Val::map(kept.map(|(key, value)| (key.clone(), value.clone())))
        }
        ("without", [other, _]) => return Err(other.is_not("a table")),
        _ => context.call(name, args)?,
    })
}

fn extreme(which: &str, values: &[Val]) -> Result<Val> {
    let Some((mut best, rest)) = values.split_first() else {
        return Err(Error::invalid(format!("an empty list has no {which}")));
    };
    for value in rest {
        if binary("<", best, value)?.is_true() != (which == "min") {
            best = value;
        }
    }
    Ok(best.clone())
}

fn range(start: i64, end: i64, context: &dyn Context) -> Result<Val> {
    context.charge(end.saturating_sub(start).max(0) as u64)?;
    Ok(Val::List((start..end).map(Val::Int).collect()))
}

/// An empty separator gives each character.
fn split(text: &str, separator: &str) -> Val {
    let parts = text.split(separator).filter(|part| !(part.is_empty() && separator.is_empty()));
    Val::List(parts.map(Val::text).collect())
}

/// JSON's keys are text, so a config holds a list by id as a table, in any order. This turns one
/// into the other.
fn numbered(items: &Val) -> Result<Val> {
    let Val::Map(entries) = items else {
        let with_id = |(id, item): (usize, &Val)| (id.to_string(), item.clone());
        return Ok(Val::map(items.as_list()?.iter().enumerate().map(with_id)));
    };
    let mut list = Vec::new();
    for id in 0..entries.len() {
        let Some(item) = entries.get(&id.to_string()) else {
            let message = format!("the table has {} keys, but no `{id}`", entries.len());
            return Err(Error::invalid(message));
        };
        list.push(item.clone());
    }
    Ok(Val::List(list.into()))
}
