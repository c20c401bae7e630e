#!/bin/sh
# Makes what docker-compose.secure.yml needs, in the current folder: passwords in .env and certificates in certs/.
# Whatever is there already is kept. Arguments are further names for the certificate: DNS:desk.lan IP:192.0.2.7
set -eu
umask 077

add_password() {
    grep -q "^$1=." .env && return
    password=$(openssl rand -hex 24)
    [ -z "$(tail -c 1 .env)" ] || echo >> .env
    echo "$1=$password" >> .env
    echo "added $1 to .env"
}

make_certificates() {
    names=DNS:nats,DNS:localhost,IP:127.0.0.1
    for name; do
        case $name in
            DNS:?* | IP:?*) names=$names,$name ;;
            *) echo "$name is neither DNS:name nor IP:address" >&2; exit 1 ;;
        esac
    done
    # The authority's key goes with this folder, so nothing else can ever be signed with it.
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cat > "$work/openssl.cnf" <<EOF
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical,CA:TRUE
keyUsage = critical,keyCertSign
subjectKeyIdentifier = hash
[server]
subjectAltName = $names
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
EOF
    for key in ca-key server-key; do
        openssl ecparam -name prime256v1 -genkey -noout -out "$work/$key.pem"
    done
    openssl req -config "$work/openssl.cnf" -x509 -extensions ca -sha256 -days 825 -subj /CN=polybus \
        -key "$work/ca-key.pem" -out "$work/ca.pem"
    openssl req -config "$work/openssl.cnf" -new -subj /CN=nats -key "$work/server-key.pem" -out "$work/server.csr"
    openssl x509 -req -extfile "$work/openssl.cnf" -extensions server -sha256 -days 825 -set_serial 1 \
        -CA "$work/ca.pem" -CAkey "$work/ca-key.pem" -in "$work/server.csr" -out "$work/server.pem"
    mkdir -p certs
    echo '*' > certs/.gitignore
    cp "$work/ca.pem" "$work/server.pem" "$work/server-key.pem" certs
    chmod a+rX certs certs/ca.pem certs/server.pem
    echo "made certs/, valid for 825 days for $names"
}

if [ -e certs/server.pem ]; then
    echo "kept certs/; delete it for new certificates"
else
    make_certificates "$@"
fi
touch .env
chmod go= .env
add_password NATS_SERVICE_PASSWORD
add_password NATS_CONSUMER_PASSWORD
add_password NATS_TRADER_PASSWORD
add_password NATS_WORKER_PASSWORD
add_password NATS_FEED_PASSWORD
add_password NATS_GATEWAY_PASSWORD
add_password NATS_RECORDER_PASSWORD
add_password NATS_NOTIFIER_PASSWORD
add_password NATS_BOTS_PASSWORD
add_password REDIS_PASSWORD
add_password REDIS_WORKER_PASSWORD
