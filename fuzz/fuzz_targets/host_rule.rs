//! A rule means the same when it is printed and read again, as it is in the hint for a refused host.
#![no_main]

use agbox::engine::HostRule;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (rule, host) = text.split_once("@@").unwrap_or((text, "example.com"));
    if let Ok(rule) = HostRule::parse(rule) {
        let printed = rule.to_string();
        assert!(!printed.contains(|c: char| c.is_whitespace() || c.is_control()));
        let again = HostRule::parse(&printed).unwrap();
        assert_eq!(again.to_string(), printed);
        assert_eq!(again.matches(host, 443), rule.matches(host, 443));
    }
});
