//! Kubernetes' quantities, such as `500m` and `2Gi`.

use nodeferry_sdk::Value;

/// None for what the API server would refuse.
pub fn quantity(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else {
        return value.as_f64();
    };
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = |suffixes: &[&str]| {
        suffixes
            .iter()
            .zip(0..)
            .find_map(|(each, power)| (*each == suffix).then_some(power))
    };
    let decimal = power(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"])
        .map(|power| 1000_f64.powi(power - 3));
    let binary =
        || power(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024_f64.powi(power));
    let exponent = || Some(10_f64.powi(suffix.strip_prefix(['e', 'E'])?.parse().ok()?));
    Some(number.parse::<f64>().ok()? * decimal.or_else(binary).or_else(exponent)?)
        .filter(|amount| amount.is_finite())
}

#[cfg(test)]
mod tests {
    use nodeferry_sdk::json;

    use super::*;

    #[test]
    fn every_notation_is_read() {
        for (text, amount) in [
            ("2", 2.0),
            ("500m", 0.5),
            ("1e3", 1e3),
            ("3M", 3e6),
            ("1.5Ki", 1536.0),
        ] {
            assert_eq!(quantity(&json!(text)), Some(amount), "{text}");
        }
        assert_eq!(quantity(&json!(4)), Some(4.0));
    }

    #[test]
    fn what_only_looks_like_one_is_refused() {
        for text in [
            "", "lots", "inf", "NaN", "G", "8GB", "8g", "8 G", "1e3G", "1e999", "1,5",
        ] {
            assert_eq!(quantity(&json!(text)), None, "{text}");
        }
    }
}
