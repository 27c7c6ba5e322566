//! A recipe's `[[check]]`s, which run before any rule.

use tensorferry_store::{Error, Notice, Result};

use super::scope::Scope;

pub(super) fn run(scope: &Scope<'_>, notices: &mut Vec<Notice>) -> Result<()> {
    for check in &scope.section.checks {
        if scope.holds([&check.that])? {
            continue;
        }
        let message = scope.text(&check.message)?;
        let help = match &check.help {
            Some(help) => Some(scope.text(help)?),
            None => None,
        };
        let Some(level) = check.level else {
            let error = Error::unsupported(message).in_file(&scope.inputs.main.name);
            return Err(help.into_iter().fold(error, Error::with_help));
        };
        let message = match help {
            Some(help) => format!("{message}; {help}"),
            None => message,
        };
        let notice = level(message);
        let refusal = scope.inputs.allowed.check(std::slice::from_ref(&notice));
        refusal.map_err(|error| error.in_file(&scope.inputs.main.name))?;
        notices.push(match &check.name {
            Some(name) => notice.with_code(format!("check:{name}")),
            None => notice.with_code("check"),
        });
    }
    Ok(())
}
