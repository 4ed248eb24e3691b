//! The SQL92 conditions by which brokers filter on properties.
//!
//! A condition is true, false or unknown, and only true matches. A missing property makes a
//! comparison unknown. Text that is compared with a number and is no number fails the whole
//! condition, wherever it stands.

use std::cmp::Ordering;

use rktmq_protocol::Properties;

/// Far more than a real filter has, so that parsing and evaluating cannot exhaust the stack.
const MAX_DEPTH: usize = 100;

#[derive(Debug)]
pub(crate) enum Condition {
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    Constant(bool),
    IsNull(String),
    /// The property's order against the value must be one of these.
    Compare(String, &'static [Ordering], Value),
    Text(String, fn(&str, &str) -> bool, String),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Text(String),
    Integer(i64),
    Float(f64),
    Bool(bool),
}

#[derive(Clone, Debug, PartialEq)]
enum Token {
    /// A name, a keyword or a symbol.
    Word(String),
    Value(Value),
}

struct NotANumber;

impl Condition {
    /// `None` if the text is not a condition.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let tokens = tokenize(text)?;
        let mut parser = Parser { rest: &tokens };
        let condition = parser.any(0)?;
        parser.rest.is_empty().then_some(condition)
    }

    pub(crate) fn matches(&self, properties: Properties<'_>) -> bool {
        matches!(self.evaluate(properties), Ok(Some(true)))
    }

    fn evaluate(&self, properties: Properties<'_>) -> Result<Option<bool>, NotANumber> {
        Ok(match self {
            Self::Any(parts) => Self::first_that_is(true, parts, properties)?,
            Self::All(parts) => Self::first_that_is(false, parts, properties)?,
            Self::Not(inner) => inner.evaluate(properties)?.map(|truth| !truth),
            Self::Constant(truth) => Some(*truth),
            Self::IsNull(name) => Some(properties.get(name).is_none()),
            Self::Compare(name, accepted, value) => match properties.get(name) {
                Some(text) => Some(accepted.contains(&value.order_of(text)?)),
                None => None,
            },
            Self::Text(name, test, part) => {
                Some(properties.get(name).is_some_and(|text| test(text, part)))
            }
        })
    }

    /// `OR` ends at the first true part and `AND` at the first false one.
    fn first_that_is(
        decisive: bool,
        parts: &[Self],
        properties: Properties<'_>,
    ) -> Result<Option<bool>, NotANumber> {
        let mut result = Some(!decisive);
        for part in parts {
            match part.evaluate(properties)? {
                Some(truth) if truth == decisive => return Ok(Some(decisive)),
                Some(_) => {}
                None => result = None,
            }
        }
        Ok(result)
    }

    fn negated_if(self, negate: bool) -> Self {
        if negate { Self::Not(self.into()) } else { self }
    }
}

impl Value {
    /// How a property's text, read as this value's type, stands to this value.
    fn order_of(&self, text: &str) -> Result<Ordering, NotANumber> {
        Ok(match self {
            Self::Text(value) => text.cmp(value),
            Self::Integer(value) => text.parse::<i64>().map_err(|_| NotANumber)?.cmp(value),
            Self::Float(value) => text.parse::<f64>().map_err(|_| NotANumber)?.total_cmp(value),
            Self::Bool(value) => text.eq_ignore_ascii_case("true").cmp(value),
        })
    }

    fn is_number(&self) -> bool {
        matches!(self, Self::Integer(_) | Self::Float(_))
    }
}

fn tokenize(text: &str) -> Option<Vec<Token>> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let end_of = |goes_on: fn(char) -> bool| {
            rest.char_indices().skip(1).find(|&(_, c)| !goes_on(c)).map_or(rest.len(), |at| at.0)
        };
        let length = match first {
            '\'' => quoted_length(rest)?,
            '(' | ')' | ',' | '=' => 1,
            '<' | '>' => end_of(|c| c == '=' || c == '>'),
            '-' | '+' | '.' | '0'..='9' => end_of(|c| c.is_ascii_alphanumeric() || c == '.'),
            'a'..='z' | 'A'..='Z' | '_' | '$' => {
                end_of(|c| c.is_ascii_alphanumeric() || c == '_' || c == '$')
            }
            _ => return None,
        };
        let word = &rest[..length];
        tokens.push(match first {
            '\'' => Token::Value(Value::Text(word[1..length - 1].replace("''", "'"))),
            '-' | '+' | '.' | '0'..='9' => Token::Value(match word.parse() {
                Ok(integer) => Value::Integer(integer),
                Err(_) => Value::Float(word.parse().ok()?),
            }),
            _ if word.eq_ignore_ascii_case("true") => Token::Value(Value::Bool(true)),
            _ if word.eq_ignore_ascii_case("false") => Token::Value(Value::Bool(false)),
            _ => Token::Word(word.into()),
        });
        rest = rest[length..].trim_start();
    }
    Some(tokens)
}

/// Two quotes in a row stand for one.
fn quoted_length(text: &str) -> Option<usize> {
    let mut length = 0;
    while text[length..].starts_with('\'') {
        length += text[length + 1..].find('\'')? + 2;
    }
    Some(length)
}

struct Parser<'a> {
    rest: &'a [Token],
}

impl Parser<'_> {
    fn any(&mut self, depth: usize) -> Option<Condition> {
        let mut parts = vec![self.all(depth)?];
        while self.accept("OR") {
            parts.push(self.all(depth)?);
        }
        Some(Condition::Any(parts))
    }

    fn all(&mut self, depth: usize) -> Option<Condition> {
        let mut parts = vec![self.term(depth)?];
        while self.accept("AND") {
            parts.push(self.term(depth)?);
        }
        Some(Condition::All(parts))
    }

    fn term(&mut self, depth: usize) -> Option<Condition> {
        if depth > MAX_DEPTH {
            return None;
        } else if self.accept("NOT") {
            return Some(Condition::Not(self.term(depth + 1)?.into()));
        } else if self.accept("(") {
            let inner = self.any(depth + 1)?;
            return self.accept(")").then_some(inner);
        }
        match self.next()? {
            Token::Value(Value::Bool(truth)) => Some(Condition::Constant(truth)),
            Token::Value(value) => {
                let (accepted, Token::Word(name)) = (self.operator(true)?, self.next()?) else {
                    return None;
                };
                comparison(&name, accepted, value)
            }
            Token::Word(name) => self.test_of(name),
        }
    }

    /// What follows a property's name.
    fn test_of(&mut self, name: String) -> Option<Condition> {
        if let Some(accepted) = self.operator(false) {
            return comparison(&name, accepted, self.value()?);
        } else if self.accept("IS") {
            let negate = self.accept("NOT");
            return self.accept("NULL").then(|| Condition::IsNull(name).negated_if(negate));
        }
        let negate = self.accept("NOT");
        let condition = if self.accept("BETWEEN") {
            let low = comparison(&name, &[Ordering::Equal, Ordering::Greater], self.value()?)?;
            if !self.accept("AND") {
                return None;
            }
            let high = comparison(&name, &[Ordering::Less, Ordering::Equal], self.value()?)?;
            Condition::All(vec![low, high])
        } else if self.accept("IN") {
            self.list(&name)?
        } else if self.accept("CONTAINS") {
            Condition::Text(name, |text, part| text.contains(part), self.text()?)
        } else if self.accept("STARTSWITH") {
            Condition::Text(name, |text, part| text.starts_with(part), self.text()?)
        } else if self.accept("ENDSWITH") {
            Condition::Text(name, |text, part| text.ends_with(part), self.text()?)
        } else {
            return None;
        };
        Some(condition.negated_if(negate))
    }

    /// Brokers take only text in a list.
    fn list(&mut self, name: &str) -> Option<Condition> {
        let mut parts = Vec::new();
        while self.accept(if parts.is_empty() { "(" } else { "," }) {
            parts.push(comparison(name, &[Ordering::Equal], Value::Text(self.text()?))?);
        }
        (!parts.is_empty() && self.accept(")")).then_some(Condition::Any(parts))
    }

    /// The orders of the property against the value that the next operator accepts.
    fn operator(&mut self, value_first: bool) -> Option<&'static [Ordering]> {
        use Ordering::{Equal, Greater, Less};
        let operators: [(&str, &str, &[Ordering]); 6] = [
            ("=", "=", &[Equal]),
            ("<>", "<>", &[Less, Greater]),
            ("<", ">", &[Less]),
            (">", "<", &[Greater]),
            ("<=", ">=", &[Less, Equal]),
            (">=", "<=", &[Equal, Greater]),
        ];
        for (symbol, mirrored, accepted) in operators {
            if self.accept(if value_first { mirrored } else { symbol }) {
                return Some(accepted);
            }
        }
        None
    }

    fn value(&mut self) -> Option<Value> {
        match self.next()? {
            Token::Value(value) => Some(value),
            Token::Word(_) => None,
        }
    }

    fn text(&mut self) -> Option<String> {
        match self.value()? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    fn next(&mut self) -> Option<Token> {
        self.rest.split_off_first().cloned()
    }

    fn accept(&mut self, word: &str) -> bool {
        let found = matches!(self.rest, [Token::Word(next), ..] if next.eq_ignore_ascii_case(word));
        if found {
            self.rest = &self.rest[1..];
        }
        found
    }
}

/// Only numbers can be less or greater.
fn comparison(name: &str, accepted: &'static [Ordering], value: Value) -> Option<Condition> {
    let is_equality = accepted.contains(&Ordering::Less) == accepted.contains(&Ordering::Greater);
    (is_equality || value.is_number()).then(|| Condition::Compare(name.into(), accepted, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_match_only_when_true() {
        let properties = Properties::new("n\u{1}5\u{2}s\u{1}it's\u{2}f\u{1}1.5\u{2}");
        let matches = |text: &str| Condition::parse(text).expect(text).matches(properties);
        for text in ["n = 5", "4 < n and n<=5", "s = 'it''s'", "f > 1.25", "x = 1 OR n <> -6"] {
            assert!(matches(text), "{text}");
        }
        for text in ["x <> 1", "NOT (x = 1)", "s > 1 OR n = 5", "n NOT BETWEEN 1 AND 5"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn broken_conditions_are_refused() {
        let deep = "(".repeat(100_000);
        for text in ["", "n >", "n = 'a", "n > 'a'", "n IN (1)", "(n = 1", "n = 1 1", "单", &deep]
        {
            assert!(Condition::parse(text).is_none(), "{text:.20}");
        }
    }
}
