//! What each vendor's API sends back for a short text reply.

use serde_json::{Value, json};

use super::REPLY;

const INPUT_TOKENS: u32 = 10;
const OUTPUT_TOKENS: u32 = 5;
const ALL_TOKENS: u32 = INPUT_TOKENS + OUTPUT_TOKENS;

pub struct Answer {
    pub content_type: &'static str,
    pub body: String,
    /// False for side calls, such as counting tokens.
    pub is_reply: bool,
}

/// The answer to a POST, or nothing for a path that no known API has.
pub fn answer(path: &str, body: &[u8]) -> Option<Answer> {
    let request: Value = serde_json::from_slice(body).unwrap_or_default();
    let (model, streams) = (&request["model"], request["stream"] == true);
    Some(match path.rsplit(['/', ':']).next()? {
        "countTokens" => side_call(json!({"totalTokens": INPUT_TOKENS})),
        "count_tokens" => side_call(json!({"input_tokens": INPUT_TOKENS})),
        "streamGenerateContent" => events(&[gemini_content()]),
        "generateContent" => whole(gemini_content()),
        "messages" if streams => anthropic_events(model),
        "messages" => whole(anthropic_message(model, true)),
        "responses" if streams => response_events(model),
        "responses" => whole(response(model)),
        "completions" if streams => completion_events(model),
        "completions" => whole(completion(model, "chat.completion", "message")),
        _ => return None,
    })
}

fn whole(value: Value) -> Answer {
    Answer { content_type: "application/json", body: value.to_string(), is_reply: true }
}

fn side_call(value: Value) -> Answer {
    Answer { is_reply: false, ..whole(value) }
}

/// Server-sent events, each named after its `type` if it has one.
fn events(events: &[Value]) -> Answer {
    let frame = |event: &Value| match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None => format!("data: {event}\n\n"),
    };
    let body = events.iter().map(frame).collect();
    Answer { content_type: "text/event-stream", body, is_reply: true }
}

/// Harnesses fold messages that share an id into one, so each needs its own.
fn fresh_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}

fn gemini_content() -> Value {
    json!({
        "candidates": [{
            "index": 0,
            "content": {"role": "model", "parts": [{"text": REPLY}]},
            "finishReason": "STOP",
        }],
        "usageMetadata": {
            "promptTokenCount": INPUT_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS,
            "totalTokenCount": ALL_TOKENS,
        },
    })
}

fn anthropic_message(model: &Value, finished: bool) -> Value {
    json!({
        "id": fresh_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": if finished { json!([{"type": "text", "text": REPLY}]) } else { json!([]) },
        "stop_reason": finished.then_some("end_turn"),
        "stop_sequence": null,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    })
}

fn anthropic_events(model: &Value) -> Answer {
    let block = json!({"type": "text", "text": ""});
    let text = json!({"type": "text_delta", "text": REPLY});
    let end = json!({"stop_reason": "end_turn", "stop_sequence": null});
    events(&[
        json!({"type": "message_start", "message": anthropic_message(model, false)}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": text}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": end, "usage": {"output_tokens": OUTPUT_TOKENS}}),
        json!({"type": "message_stop"}),
    ])
}

fn response(model: &Value) -> Value {
    json!({
        "id": fresh_id("resp"),
        "object": "response",
        "status": "completed",
        "model": model,
        "output": [{
            "id": fresh_id("msg"),
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": REPLY, "annotations": []}],
        }],
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": ALL_TOKENS,
        },
    })
}

fn response_events(model: &Value) -> Answer {
    let response = response(model);
    let item = &response["output"][0];
    let begun = json!({"id": item["id"], "type": "message", "role": "assistant", "content": []});
    events(&[
        json!({"type": "response.created", "response": {"id": response["id"]}}),
        json!({"type": "response.output_item.added", "output_index": 0, "item": begun}),
        json!({
            "type": "response.output_text.delta",
            "item_id": item["id"],
            "output_index": 0,
            "content_index": 0,
            "delta": REPLY,
        }),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": response}),
    ])
}

fn completion(model: &Value, object: &str, text_field: &str) -> Value {
    json!({
        "id": fresh_id("chatcmpl"),
        "object": object,
        "created": jiff::Timestamp::now().as_second(),
        "model": model,
        "choices": [{
            "index": 0,
            text_field: {"role": "assistant", "content": REPLY},
            "finish_reason": "stop",
        }],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": ALL_TOKENS,
        },
    })
}

fn completion_events(model: &Value) -> Answer {
    let mut answer = events(&[completion(model, "chat.completion.chunk", "delta")]);
    answer.body.push_str("data: [DONE]\n\n");
    answer
}
