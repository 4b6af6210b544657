//! The value of an `#if`, once its macros are expanded.

use super::MAX_DEPTH;
use super::lexer::Token;

/// The loosest first.
const LEVELS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

/// `None` if it is no expression.
pub fn holds(tokens: &[Token]) -> Option<bool> {
    let mut rest = Rest(tokens);
    rest.choice(0).filter(|_| rest.0.is_empty()).map(|value| value != 0)
}

struct Rest<'a>(&'a [Token]);

impl<'a> Rest<'a> {
    fn take(&mut self, wanted: &[&str]) -> Option<&'a str> {
        self.0.first().filter(|token| wanted.contains(&&*token.text))?;
        self.0.split_off_first().map(|token| &*token.text)
    }

    fn choice(&mut self, depth: usize) -> Option<i64> {
        let condition = self.operation(0, depth)?;
        if self.take(&["?"]).is_none() {
            return Some(condition);
        }
        let (yes, _, no) = (self.choice(depth + 1)?, self.take(&[":"])?, self.choice(depth + 1)?);
        Some(if condition != 0 { yes } else { no })
    }

    fn operation(&mut self, level: usize, depth: usize) -> Option<i64> {
        let Some(operators) = LEVELS.get(level) else { return self.operand(depth) };
        let mut value = self.operation(level + 1, depth)?;
        while let Some(operator) = self.take(operators) {
            value = apply(operator, value, self.operation(level + 1, depth)?);
        }
        Some(value)
    }

    fn operand(&mut self, depth: usize) -> Option<i64> {
        let token = self.0.split_off_first().filter(|_| depth < MAX_DEPTH)?;
        Some(match &*token.text {
            "!" => (self.operand(depth + 1)? == 0).into(),
            "~" => !self.operand(depth + 1)?,
            "-" => self.operand(depth + 1)?.wrapping_neg(),
            "+" => self.operand(depth + 1)?,
            "(" => (self.choice(depth + 1)?, self.take(&[")"])?).0,
            _ if token.is_name() => 0,
            number => {
                let number = number.to_lowercase();
                let number = number.trim_end_matches(['u', 'l']);
                let radix = if number.starts_with('0') { 8 } else { 10 };
                let (digits, radix) =
                    number.strip_prefix("0x").map_or((number, radix), |hex| (hex, 16));
                u64::from_str_radix(digits, radix).ok()? as i64
            }
        })
    }
}

fn apply(operator: &str, left: i64, right: i64) -> i64 {
    match operator {
        "||" => (left != 0 || right != 0).into(),
        "&&" => (left != 0 && right != 0).into(),
        "|" => left | right,
        "^" => left ^ right,
        "&" => left & right,
        "==" => (left == right).into(),
        "!=" => (left != right).into(),
        "<" => (left < right).into(),
        ">" => (left > right).into(),
        "<=" => (left <= right).into(),
        ">=" => (left >= right).into(),
        "<<" => left.wrapping_shl(right as u32),
        ">>" => left.wrapping_shr(right as u32),
        "+" => left.wrapping_add(right),
        "-" => left.wrapping_sub(right),
        "*" => left.wrapping_mul(right),
        // A division by zero is allowed on the side of `&&` that C does not look at.
        "/" => left.checked_div(right).unwrap_or(0),
        _ => left.checked_rem(right).unwrap_or(0),
    }
}
