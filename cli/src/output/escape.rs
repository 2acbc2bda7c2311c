//! Keeps text from guests, registries and users from driving the terminal.

/// Spells out each character that a terminal would obey rather than show.
pub fn escape(text: &str) -> String {
    replace(text, is_active, |c| c.escape_default().to_string())
}

/// Does the same to serialised JSON, whose strings already have ASCII's controls escaped.
pub fn escape_json(json: &str) -> String {
    replace(json, |c| c != '\n' && is_active(c), |c| format!("\\u{:04x}", u32::from(c)))
}

fn is_active(c: char) -> bool {
    let reorders_text = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || reorders_text
}

fn replace(text: &str, matches: impl Fn(char) -> bool, spell: impl Fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        if matches(c) {
            safe.push_str(&spell(c))
        } else {
            safe.push(c)
        }
        safe
    })
}
