//! Where replies come from: a Gemini endpoint if one is set up, else the conversation itself.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::store::{Store, Turn};

pub enum Model {
    /// Answers with the earlier prompts, which shows what was resumed.
    Offline,
    Gemini {
        base_url: String,
        key: String,
    },
}

impl Model {
    /// Like the real program, it ignores the key unless the settings choose that provider.
    pub fn choose(store: &Store) -> Self {
        let chosen = || {
            let key = std::env::var("GEMINI_API_KEY").ok()?;
            let base_url = std::env::var("GOOGLE_GEMINI_BASE_URL").ok()?;
            let settings = std::fs::read(store.root.join("settings.json")).ok()?;
            let settings: Value = serde_json::from_slice(&settings).ok()?;
            (settings["modelProvider"] == "gemini").then_some(Self::Gemini { base_url, key })
        };
        chosen().unwrap_or(Self::Offline)
    }

    pub fn reply(&self, earlier: &[Turn], prompt: &str) -> Result<String> {
        match self {
            Self::Gemini { base_url, key } => ask_gemini(base_url, key, earlier, prompt),
            Self::Offline if earlier.is_empty() => Ok("This conversation is new.".to_owned()),
            Self::Offline => {
                let prompts: Vec<&str> = earlier.iter().map(|turn| turn.prompt.as_str()).collect();
                Ok(format!("Earlier you said: {}", prompts.join(" | ")))
            }
        }
    }
}

fn ask_gemini(base_url: &str, key: &str, earlier: &[Turn], prompt: &str) -> Result<String> {
    let said = |role: &str, text: &str| json!({"role": role, "parts": [{"text": text}]});
    let earlier = earlier.iter().flat_map(|t| [said("user", &t.prompt), said("model", &t.reply)]);
    let contents: Vec<Value> = earlier.chain([said("user", prompt)]).collect();
    let url: ureq::http::Uri = format!(
        "{}/v1beta/models/stand-in:streamGenerateContent?alt=sse",
        base_url.trim_end_matches('/')
    )
    .parse()?;
    // Go sends nothing for loopback through a proxy.
    let is_loopback = matches!(url.host(), Some("localhost" | "127.0.0.1"));
    let proxy = ureq::Proxy::try_from_env().filter(|_| !is_loopback);
    let agent = ureq::Agent::config_builder().proxy(proxy).build().new_agent();
    let request = agent.post(url).header("x-goog-api-key", key).content_type("application/json");
    let mut response = request.send(json!({"contents": contents}).to_string())?;
    let events = response.body_mut().read_to_string()?;
    let event = events.lines().find_map(|line| line.strip_prefix("data: "));
    let event: Value = serde_json::from_str(event.context("the model sent no event")?)?;
    let text = event["candidates"][0]["content"]["parts"][0]["text"].as_str();
    Ok(text.context("the model sent no text")?.to_owned())
}
