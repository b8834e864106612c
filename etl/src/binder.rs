//! Finds the `:name` parameters in SQL, past each dialect's strings, comments and casts.

use crate::driver::Dialect;
use crate::error::{Error, Result};
use crate::value::OwnedValue;

/// How a dialect departs from standard SQL in what it quotes and comments.
#[derive(Clone, Copy, Default)]
pub(crate) struct Syntax {
    /// A backslash escapes the next character of a string.
    pub backslash_escapes: bool,
    /// The same, but only in `E'…'`.
    pub escape_strings: bool,
    pub dollar_quotes: bool,
    pub backtick_names: bool,
    pub bracket_names: bool,
    pub nested_comments: bool,
    /// `#` starts a comment, and `--` only does before white space.
    pub hash_comments: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    /// A comment or white space.
    Blank,
    /// A string or a quoted name.
    Quoted,
    Word,
    /// `:name`, with its colon.
    Parameter,
    Symbol,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

fn word_len(bytes: &[u8]) -> usize {
    bytes.iter().take_while(|b| is_word(**b)).count()
}

/// Cuts `sql` into tokens that add up to it. What is left open runs to the end.
pub(crate) fn tokens(sql: &str, syntax: Syntax) -> impl Iterator<Item = (Token, &str)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let before = sql.as_bytes()[..at].last().copied();
        let (token, len) = next_token(
            sql.get(at..).filter(|rest| !rest.is_empty())?,
            before,
            syntax,
        );
        let start = at;
        at = (at + len).min(sql.len());
        Some((token, &sql[start..at]))
    })
}

fn next_token(rest: &str, before: Option<u8>, syntax: Syntax) -> (Token, usize) {
    let bytes = rest.as_bytes();
    let through = |from: usize, end: &str| {
        rest[from..]
            .find(end)
            .map_or(rest.len(), |i| from + i + end.len())
    };
    match bytes {
        [b'-', b'-', next, ..] if syntax.hash_comments && !next.is_ascii_whitespace() => {
            (Token::Symbol, 1)
        }
        [b'-', b'-', ..] => (Token::Blank, through(2, "\n")),
        [b'#', ..] if syntax.hash_comments => (Token::Blank, through(1, "\n")),
        [b'/', b'*', ..] if syntax.nested_comments => (Token::Blank, nested_comment_len(bytes)),
        [b'/', b'*', ..] => (Token::Blank, through(2, "*/")),
        [b'e' | b'E', b'\'', ..] if syntax.escape_strings => {
            (Token::Quoted, 1 + quoted_len(&bytes[1..], true))
        }
        [b'\'' | b'"', ..] => (Token::Quoted, quoted_len(bytes, syntax.backslash_escapes)),
        [b'`', ..] if syntax.backtick_names => (Token::Quoted, quoted_len(bytes, false)),
        [b'[', ..] if syntax.bracket_names => (Token::Quoted, through(1, "]")),
        [b'$', tag @ ..]
            if syntax.dollar_quotes && !tag.first().is_some_and(u8::is_ascii_digit) =>
        {
            match rest
                .get(..word_len(tag) + 2)
                .filter(|opening| opening.ends_with('$'))
            {
                Some(opening) => (Token::Quoted, through(opening.len(), opening)),
                None => (Token::Symbol, 1),
            }
        }
        [b':', b':', ..] => (Token::Symbol, 2),
        // Straight after an operand, a colon is a slice, as in `a[lo:hi]`.
        [b':', name @ ..]
            if name
                .first()
                .is_some_and(|b| is_word(*b) && !b.is_ascii_digit())
                && !before.is_some_and(|b| is_word(b) || b"])\"".contains(&b)) =>
        {
            (Token::Parameter, 1 + word_len(name))
        }
        [first, ..] if is_word(*first) => (
            Token::Word,
            bytes
                .iter()
                .take_while(|b| is_word(**b) || **b == b'$')
                .count(),
        ),
        [first, ..] if first.is_ascii_whitespace() => (Token::Blank, 1),
        _ => (Token::Symbol, 1),
    }
}

fn quoted_len(bytes: &[u8], backslash_escapes: bool) -> usize {
    let mut at = 1;
    while let Some(&byte) = bytes.get(at) {
        let doubled = byte == bytes[0] && bytes.get(at + 1) == Some(&byte);
        if doubled || (backslash_escapes && byte == b'\\') {
            at += 2;
        } else if byte == bytes[0] {
            return at + 1;
        } else {
            at += 1;
        }
    }
    bytes.len()
}

fn nested_comment_len(bytes: &[u8]) -> usize {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 && at < bytes.len() {
        match bytes[at..] {
            [b'/', b'*', ..] => (at, depth) = (at + 2, depth + 1),
            [b'*', b'/', ..] => (at, depth) = (at + 2, depth - 1),
            _ => at += 1,
        }
    }
    at
}

/// Whether `sql` uses the parameter `:name`.
pub(crate) fn mentions(sql: &str, syntax: Syntax, name: &str) -> bool {
    tokens(sql, syntax).any(|(token, text)| token == Token::Parameter && &text[1..] == name)
}

/// A user's query without what trails it, so that it can stand inside another.
pub(crate) fn single_statement(sql: &str, syntax: Syntax) -> Result<&str> {
    let (mut at, mut end, mut closed) = (0, 0, false);
    for (token, text) in tokens(sql, syntax) {
        at += text.len();
        match (token, text) {
            (Token::Blank, _) => {}
            (Token::Symbol, ";") => closed = true,
            _ if closed => {
                return Err(Error::config(
                    "this holds several statements; a query is one",
                ));
            }
            _ => end = at,
        }
    }
    if end == 0 {
        Err(Error::config("the query is empty"))
    } else {
        Ok(&sql[..end])
    }
}

/// SQL in a dialect's own placeholders, with their values in order.
#[derive(Clone, Debug)]
pub(crate) struct Statement {
    pub sql: String,
    pub values: Vec<OwnedValue>,
}

impl Statement {
    pub fn plain(sql: impl Into<String>) -> Self {
        Self {
            sql: sql.into(),
            values: Vec::new(),
        }
    }

    /// Replaces each `:name` with a placeholder. A name that `parameters` lacks is an error.
    pub fn bind<N: AsRef<str>>(
        dialect: &dyn Dialect,
        sql: &str,
        parameters: &[(N, OwnedValue)],
    ) -> Result<Self> {
        let mut bound = Self::plain(String::with_capacity(sql.len()));
        let mut numbered: Vec<&str> = Vec::new();
        let mut brackets = 0;
        for (token, text) in tokens(sql, dialect.syntax()) {
            brackets += i32::from(text == "[") - i32::from(text == "]");
            let name = (token == Token::Parameter).then(|| &text[1..]);
            match name.map(|name| {
                (
                    name,
                    parameters.iter().find(|(known, _)| known.as_ref() == name),
                )
            }) {
                Some((name, Some((_, value)))) => {
                    let earlier = numbered
                        .iter()
                        .position(|n| *n == name)
                        .filter(|_| dialect.numbers_placeholders());
                    if earlier.is_none() {
                        numbered.push(name);
                        bound.values.push(value.clone());
                    }
                    let number = earlier.map_or(numbered.len(), |index| index + 1);
                    bound.sql += &dialect.placeholder(number, value.borrow());
                }
                // Inside brackets it is the upper bound of a slice, as in `a[:n]`.
                Some((name, None)) if brackets <= 0 => {
                    return Err(Error::config(format!(
                        "the query uses :{name}, which nothing gives a value"
                    ))
                    .suggest(name, parameters.iter().map(|(known, _)| known.as_ref())));
                }
                _ => bound.sql += text,
            }
        }
        Ok(bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::dialect_named;

    fn bind(database: &str, sql: &str) -> (String, usize) {
        let parameters = ["since", "id", "id2"].map(|name| (name, OwnedValue::Int(1)));
        let bound = Statement::bind(dialect_named(database), sql, &parameters).unwrap();
        (bound.sql, bound.values.len())
    }

    #[cfg(feature = "postgresql")]
    #[test]
    fn postgresql_binds_only_real_parameters() {
        let inert = r#"'12:30 :a', "b:c", $$:z$$, $t$ $$ :z $t$, E'\' :e', 'é\', arr[1:2], arr[lo:hi], arr[:n] /* /* :c */ :c */ -- :y"#;
        let (sql, count) = bind(
            "postgresql",
            &format!("{inert}\n:since::timestamp, :id, :id2, :id, a$b$ = :id"),
        );
        assert_eq!(
            (sql, count),
            (format!("{inert}\n$1::timestamp, $2, $3, $2, a$b$ = $2"), 3)
        );
    }

    #[cfg(feature = "mysql")]
    #[test]
    fn mysql_binds_only_real_parameters() {
        let inert = "'it\\'s :a', `b :c`, @v := 1 # :x\n -- :y\n";
        assert_eq!(
            bind("mysql", &format!("{inert}1--:id, :id")),
            (format!("{inert}1--?, ?"), 2)
        );
    }

    #[test]
    fn sqlite_binds_only_real_parameters() {
        let inert = "[a :b], `c :d`, 'e'' :f\\' /* :g */ ";
        assert_eq!(
            bind("sqlite", &format!("{inert}:id2, :id")),
            (format!("{inert}?1, ?2"), 2)
        );
    }

    #[test]
    fn an_unknown_parameter_is_named() {
        let error = Statement::bind(
            dialect_named("sqlite"),
            "SELECT :ID",
            &[("id", OwnedValue::Null)],
        );
        assert!(
            error
                .unwrap_err()
                .to_string()
                .ends_with("did you mean \"id\"?")
        );
    }

    #[test]
    fn a_query_loses_its_tail_and_is_one_statement() {
        let syntax = Syntax::default();
        assert_eq!(
            single_statement("SELECT ';' ; -- done\n", syntax).unwrap(),
            "SELECT ';'"
        );
        assert!(single_statement("SELECT 1; SELECT 2", syntax).is_err());
    }

    #[test]
    fn tokens_add_up_to_any_text() {
        let alphabet: Vec<char> = "'\"`[]$:\\-/*#eé \n1;".chars().collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let sql: String = (0..random.usize(..12))
                .map(|_| random.choice(&alphabet).unwrap())
                .collect();
            let syntax = Syntax {
                backslash_escapes: random.bool(),
                escape_strings: random.bool(),
                dollar_quotes: random.bool(),
                backtick_names: random.bool(),
                bracket_names: random.bool(),
                nested_comments: random.bool(),
                hash_comments: random.bool(),
            };
            assert_eq!(
                tokens(&sql, syntax)
                    .map(|(_, text)| text)
                    .collect::<String>(),
                sql
            );
        }
    }
}
