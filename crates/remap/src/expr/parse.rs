//! From an expression's text to its tree, by precedence climbing.

use tensorferry_store::{Error, Result};

use super::{Ast, Val};

/// Together these bound the height of a tree, and so all recursion over it.
const MAX_TOKENS: usize = 1000;
const MAX_NESTING: usize = 48;

/// Binary operators and how tightly they bind.
const OPERATORS: [(&str, u8); 17] = [
    ("or", 1),
    ("and", 2),
    ("==", 4),
    ("!=", 4),
    ("<=", 4),
    (">=", 4),
    ("<", 4),
    (">", 4),
    ("in", 4),
    ("??", 5),
    ("+", 6),
    ("-", 6),
    ("**", 9),
    ("*", 7),
    ("//", 7),
    ("/", 7),
    ("%", 7),
];
const NOT: u8 = 3;
const COMPARISON: u8 = 4;
const NEGATION: u8 = 8;

pub(crate) fn parse(text: &str) -> Result<Ast> {
    let mut parser = Parser { tokens: tokens(text)?, at: 0, nesting: 0 };
    let ast = parser.conditional()?;
    if parser.peek().is_empty() { Ok(ast) } else { Err(parser.unexpected("the end")) }
}

pub(crate) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn tokens(text: &str) -> Result<Vec<&str>> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let len = if first == '\'' || first == '"' {
            rest[1..].find(first).ok_or_else(|| Error::invalid("a quote is not closed"))? + 2
        } else if first.is_ascii_digit() {
            let continues = |(at, c): (usize, char)| {
                is_word(c) || c == '.' || "+-".contains(c) && rest[..at].ends_with('e')
            };
            rest.char_indices().find(|&next| !continues(next)).map_or(rest.len(), |(at, _)| at)
        } else if is_word(first) {
            rest.find(|c| !is_word(c)).unwrap_or(rest.len())
        } else {
            OPERATORS
                .iter()
                .find(|(symbol, _)| rest.starts_with(symbol))
                .map_or(first.len_utf8(), |(symbol, _)| symbol.len())
        };
        tokens.push(&rest[..len]);
        rest = rest[len..].trim_start();
        if tokens.len() > MAX_TOKENS {
            return Err(Error::invalid("the expression is too long")
                .with_help("move parts of it into `[vars]`"));
        }
    }
    Ok(tokens)
}

struct Parser<'a> {
    tokens: Vec<&'a str>,
    at: usize,
    nesting: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &'a str {
        self.tokens.get(self.at).copied().unwrap_or("")
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    fn unexpected(&self, wanted: &str) -> Error {
        let found = if self.peek().is_empty() {
            "the end".to_owned()
        } else {
            format!("`{}`", self.peek())
        };
        Error::invalid(format!("expected {wanted} in this expression, found {found}")).with_help(
            "this string is an expression; plain text goes in single quotes inside it, like \"'text'\"",
        )
    }

    fn nested(&mut self, parse: impl FnOnce(&mut Self) -> Result<Ast>) -> Result<Ast> {
        if self.nesting == MAX_NESTING {
            return Err(Error::invalid("the expression is nested too deeply")
                .with_help("move parts of it into `[vars]`"));
        }
        self.nesting += 1;
        let ast = parse(self);
        self.nesting -= 1;
        ast
    }

    fn conditional(&mut self) -> Result<Ast> {
        let value = self.binary(0)?;
        if !self.eat("if") {
            return Ok(value);
        }
        let condition = self.binary(0)?;
        let absent = Ast::Literal(Val::missing("else"));
        let otherwise = if self.eat("else") { self.nested(Self::conditional)? } else { absent };
        Ok(Ast::If(Box::new([condition, value, otherwise])))
    }

    /// An expression whose operators all bind more tightly than `floor`.
    fn binary(&mut self, floor: u8) -> Result<Ast> {
        self.nested(|parser| {
            let mut left = if parser.eat("not") {
                Ast::Not(Box::new(parser.binary(NOT)?))
            } else if parser.eat("-") {
                Ast::Binary("-", Box::new([Ast::Literal(Val::Int(0)), parser.binary(NEGATION)?]))
            } else {
                parser.postfix()?
            };
            loop {
                let negated = floor < COMPARISON
                    && parser.tokens[parser.at..].starts_with(&["not", "in"])
                    && parser.eat("not");
                let Some(&(symbol, power)) = OPERATORS
                    .iter()
                    .find(|&&(symbol, power)| symbol == parser.peek() && power > floor)
                else {
                    return Ok(left);
                };
                parser.at += 1;
                left = Ast::Binary(
                    symbol,
                    Box::new([left, parser.binary(power - u8::from(symbol == "**"))?]),
                );
                if negated {
                    left = Ast::Not(Box::new(left));
                }
            }
        })
    }

    fn postfix(&mut self) -> Result<Ast> {
        let mut value = self.atom()?;
        loop {
            let key = if self.eat(".") {
                Ast::Literal(Val::text(self.word()?))
            } else if self.eat("[") {
                let key = self.conditional()?;
                self.expect("]")?;
                key
            } else {
                return Ok(value);
            };
            value = Ast::Index(Box::new([value, key]));
        }
    }

    fn word(&mut self) -> Result<&'a str> {
        let word = self.peek();
        if !word.starts_with(is_word) || word.starts_with(|c: char| c.is_ascii_digit()) {
            return Err(self.unexpected("a value"));
        }
        self.at += 1;
        Ok(word)
    }

    fn atom(&mut self) -> Result<Ast> {
        let token = self.peek();
        let literal = match token {
            "null" => Val::Null,
            "true" | "false" => Val::Bool(token == "true"),
            _ if token.starts_with(['\'', '"']) => Val::text(&token[1..token.len() - 1]),
            _ if token.starts_with(|c: char| c.is_ascii_digit()) => token
                .parse()
                .map(Val::Int)
                .or_else(|_| token.parse().map(Val::Float))
                .map_err(|_| self.unexpected("a number"))?,
            _ if self.eat("[") => return self.list(),
            _ if self.eat("(") => {
                let inner = self.conditional()?;
                return self.expect(")").map(|()| inner);
            }
            _ => {
                let name = self.word()?.to_owned();
                return Ok(if self.eat("(") {
                    Ast::Call(name, self.items(")")?)
                } else {
                    Ast::Name(name)
                });
            }
        };
        self.at += 1;
        Ok(Ast::Literal(literal))
    }

    /// What follows a `[`: items, or one item and `for`.
    fn list(&mut self) -> Result<Ast> {
        if self.eat("]") {
            return Ok(Ast::List(Vec::new()));
        }
        let first = self.conditional()?;
        if self.eat("for") {
            let name = self.word()?.to_owned();
            self.expect("in")?;
            let list = self.binary(0)?;
            let condition =
                if self.eat("if") { self.binary(0)? } else { Ast::Literal(Val::Bool(true)) };
            self.expect("]")?;
            return Ok(Ast::For(name, Box::new([first, list, condition])));
        }
        if self.peek() != "]" {
            self.expect(",")?;
        }
        let mut items = self.items("]")?;
        items.insert(0, first);
        Ok(Ast::List(items))
    }

    fn items(&mut self, close: &str) -> Result<Vec<Ast>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(self.conditional()?);
            if self.peek() != close {
                self.expect(",")?;
            }
        }
        Ok(items)
    }
}
