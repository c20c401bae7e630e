#!/bin/sh
# Prints Alertmanager's configuration, which cannot read the environment itself.
# Without ALERT_WEBHOOK_URL, alerts are shown on Alertmanager's page and sent nowhere.
set -eu
url=${ALERT_WEBHOOK_URL:-}
format=$(printf %s "${ALERT_WEBHOOK_FORMAT:-}" | tr '[:upper:]' '[:lower:]')

fail() {
    echo "$1" >&2
    exit 1
}

# Slack and Discord refuse Alertmanager's own JSON.
case $url in
    '') format=none ;;
    *[[:space:]\']*) fail "ALERT_WEBHOOK_URL must not hold spaces or quotes" ;;
    https://hooks.slack.com/*) format=${format:-slack} ;;
    https://discord.com/api/webhooks/* | https://discordapp.com/api/webhooks/*) format=${format:-discord} ;;
    http://?* | https://?*) format=${format:-json} ;;
    *) fail "ALERT_WEBHOOK_URL must begin with http:// or https://" ;;
esac

text='"{{ range .Alerts }}{{ .Annotations.summary }} ({{ .Annotations.runbook }})\n{{ end }}"'
case $format in
    none) receiver= ;;
    json) receiver="webhook_configs: [{url: '$url', send_resolved: true}]" ;;
    slack) receiver="slack_configs: [{api_url: '$url', send_resolved: true, text: $text}]" ;;
    discord) receiver="discord_configs: [{webhook_url: '$url', send_resolved: true, message: $text}]" ;;
    *) fail "ALERT_WEBHOOK_FORMAT must be json, slack or discord" ;;
esac

cat "$(dirname "$0")/routing.yml"
printf '\nreceivers:\n  - name: webhook\n    %s\n' "$receiver"
