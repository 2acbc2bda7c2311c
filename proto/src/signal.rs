//! Signals, as people and images name them.

#[cfg(test)]
mod tests;

/// Linux's signals, in order of number from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                       TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const RTMIN: u32 = 34;
const RTMAX: u32 = 64;

/// Reads a signal as Docker does: a number, or a name with or without `SIG`.
pub fn number(text: &str) -> Option<u32> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let number = match (name, name.split_at_checked(6)) {
        ("RTMIN", _) => RTMIN,
        ("RTMAX", _) => RTMAX,
        (_, Some(("RTMIN+", step))) => RTMIN.checked_add(step.parse().ok()?)?,
        (_, Some(("RTMAX-", step))) => RTMAX.checked_sub(step.parse().ok()?)?,
        _ => name
            .parse()
            .ok()
            .or_else(|| Some((1..).zip(SIGNALS.split(' ')).find(|&(_, known)| known == name)?.0))?,
    };
    (1..=RTMAX).contains(&number).then_some(number)
}
