//! Kubernetes' amounts.

/// An amount of a resource, such as `500m` or `2Gi`.
pub fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let (base, power) = match &text[number.len()..] {
        "" => (1.0_f64, 0),
        suffix => match suffix.strip_suffix('i') {
            Some(prefix) => (1024.0, i32::try_from("KMGTPE".find(prefix)?).ok()? + 1),
            None => (1000.0, i32::try_from("num kMGTPE".find(suffix)?).ok()? - 3),
        },
    };
    Some(number.parse::<f64>().ok()? * base.powi(power))
}
