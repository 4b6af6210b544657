//! Names a method as the JVM's own perf map does: `long a.b.Class.method(int, java.lang.String[])`.

use super::structures::Structures;
use crate::memory::{Memory, Read, check};

pub fn method_name(at: &Structures, memory: &mut Memory, method: u64) -> Read<String> {
    let constants = memory.word(method, at.method_constants)?;
    let pool = memory.word(constants, at.constants_pool)?;
    let mut from_pool = |field: u64| {
        let index = u64::from(memory.short(constants, field)?);
        let entry = memory.word(pool, at.pool_size.wrapping_add(8 * index))?;
        symbol(at, memory, entry)
    };
    let (name, signature) = (from_pool(at.constants_name)?, from_pool(at.constants_signature)?);
    check(signature.starts_with('('))?;
    let class = memory.word(pool, at.pool_class)?;
    let class = memory.word(class, at.class_name)?;
    Ok(readable(&symbol(at, memory, class)?, &name, &signature))
}

fn symbol(at: &Structures, memory: &mut Memory, address: u64) -> Read<String> {
    const LONGEST: u64 = 2 << 10;
    let length = u64::from(memory.short(address, at.symbol_length)?).min(LONGEST);
    let bytes = memory.bytes(address.wrapping_add(at.symbol_text), length, LONGEST)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn readable(class: &str, name: &str, signature: &str) -> String {
    // A lambda's class ends in an address, which would differ in the next run.
    let class = class.split_once("+0x").map_or(class, |(class, _)| class);
    let (parameters, result) =
        signature.trim_start_matches('(').split_once(')').unwrap_or_default();
    format!("{} {}.{name}({})", types(result), class.replace('/', "."), types(parameters))
}

fn types(descriptors: &str) -> String {
    let (mut types, mut letters, mut dimensions) = (Vec::new(), descriptors.chars(), 0);
    while let Some(letter) = letters.next() {
        let name: String = match letter {
            '[' => {
                dimensions += 1;
                continue;
            }
            'L' => letters.by_ref().take_while(|&letter| letter != ';').collect(),
            'B' => "byte".into(),
            'C' => "char".into(),
            'D' => "double".into(),
            'F' => "float".into(),
            'I' => "int".into(),
            'J' => "long".into(),
            'S' => "short".into(),
            'Z' => "boolean".into(),
            _ => "void".into(),
        };
        types.push(name.replace('/', ".") + &"[]".repeat(std::mem::take(&mut dimensions)));
    }
    types.join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn descriptors_are_spelt_as_in_source() {
        assert_eq!(
            super::readable("a/B$$Lambda+0x0007f", "run", "(I[[Ljava/lang/String;Z)[J"),
            "long[] a.B$$Lambda.run(int, java.lang.String[][], boolean)"
        );
    }
}
